"""The feature flag for code paths that have not yet passed their tests on a GPU."""

import os


def is_experimental_enabled() -> bool:
    return os.environ.get("ANYGRAD_CUDA_EXPERIMENTAL") == "1"
