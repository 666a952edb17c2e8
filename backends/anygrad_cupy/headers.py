"""Reads the CUDA C++ headers in `include`.

Their text is prepended to each kernel, so that CuPy's kernel cache is keyed by their contents.
"""

from importlib.resources import files

from anygrad.backend.philox import KEY_INCREMENTS, MULTIPLIERS, ROUND_COUNT


def read_header(file_name: str) -> str:
    return (files("anygrad_cupy") / "include" / file_name).read_text(encoding="utf-8")


PHILOX_SOURCE = "\n".join(
    [
        f"#define PHILOX_ROUND_COUNT {ROUND_COUNT}",
        *(f"#define PHILOX_MULTIPLIER_{i} {x}ull" for i, x in enumerate(MULTIPLIERS)),
        *(f"#define PHILOX_KEY_INCREMENT_{i} {x}ull" for i, x in enumerate(KEY_INCREMENTS)),
        read_header("philox.cuh"),
    ]
)
