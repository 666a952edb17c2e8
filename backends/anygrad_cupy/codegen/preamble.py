"""The CUDA C++ helpers that precede every generated kernel."""

from anygrad_cupy.codegen.cost_model import THREADS_PER_BLOCK, WARP_SIZE
from anygrad_cupy.headers import PHILOX_SOURCE, read_header

# Disabling FMA contraction makes each op round as in eager mode. Dot products call `fma` directly.
NVRTC_OPTIONS = ("--std=c++17", "--fmad=false")

PREAMBLE = "\n".join(
    [
        f"const unsigned THREADS = {THREADS_PER_BLOCK}, WARP = {WARP_SIZE};",
        PHILOX_SOURCE,
        read_header("kernel_helpers.cuh"),
        read_header("matmul_tiles.cuh"),
    ]
)
