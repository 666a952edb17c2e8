"""Runs a program's `check_` functions on every rank."""

import os
import re
import sys
import warnings
from contextlib import contextmanager
from datetime import timedelta

import anygrad
from anygrad import distributed as dist
from anygrad.backend import collectives


@contextmanager
def assert_raises(error_type, pattern):
    try:
        yield
    except error_type as error:
        assert re.search(pattern, str(error), re.DOTALL), error
    else:
        raise AssertionError(
            f"expected {error_type.__name__} matching {pattern!r}, but nothing was raised"
        )


def run_checks(namespace):
    """Call each `check_...(rank, world_size)` in `namespace`, or those named in `sys.argv`."""
    warnings.simplefilter("error")
    collectives._MAX_CHUNK_BYTES = int(os.getenv("MAX_CHUNK_BYTES", collectives._MAX_CHUNK_BYTES))
    dist.init_process_group("mpi", timeout=timedelta(seconds=60))  # The ranks may share a GPU.
    for name in sys.argv[1:] or [name for name in namespace if name.startswith("check_")]:
        anygrad.manual_seed(0)
        namespace[name](dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
    print("every check passed")
