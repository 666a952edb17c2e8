"""Eager kernels for ops that CuPy lacks, or whose CuPy results differ from NumPy and PyTorch."""

import cupy

from anygrad_cupy.headers import PHILOX_SOURCE

# `F` is the compute type: double for double, and float for every narrower type.
_COMPUTE_TYPEDEF = "typedef decltype(1.0f * to_compute_type(T())) F;"
_PREAMBLE = """
__device__ inline double to_compute_type(double x) { return x; }
template <typename NarrowFloat> __device__ float to_compute_type(NarrowFloat x) { return float(x); }
"""
_DIVISION_PROLOGUE = """
const F dividend = F(a), divisor = F(b), modulus = fmod(dividend, divisor);
const bool needs_adjustment = modulus != 0 && (modulus < 0) != (divisor < 0);
"""


def _make_float_kernel(name: str, inputs: str, body: str) -> cupy.ElementwiseKernel:
    return cupy.ElementwiseKernel(
        inputs, "T y", _COMPUTE_TYPEDEF + body, f"anygrad_{name}", preamble=_PREAMBLE
    )


erf = _make_float_kernel("erf", "T x", "y = T(erf(F(x)))")
chain = _make_float_kernel(
    "chain",
    "T grad, T derivative",
    "y = T(F(grad) != 0 || isfinite(F(derivative)) ? F(grad) * F(derivative) : 0)",
)
# CuPy computes floor(a / b), which gives 1 // 0.1 == 10 and 1 % inf == NaN.
floor_divide = _make_float_kernel(
    "floor_divide",
    "T a, T b",
    _DIVISION_PROLOGUE
    + "y = T(divisor == 0 ? dividend / divisor "
    + ": rint((dividend - modulus) / divisor) - F(needs_adjustment))",
)
remainder = _make_float_kernel(
    "remainder",
    "T a, T b",
    _DIVISION_PROLOGUE + "y = T(needs_adjustment ? modulus + divisor : modulus)",
)
sign = cupy.ElementwiseKernel(
    "T x", "T y", "y = x != x ? x : T(int(x > T(0)) - int(x < T(0)))", "anygrad_sign"
)
where = cupy.ElementwiseKernel(
    "bool condition, T a, T b", "T y", "y = condition ? a : b", "anygrad_where"
)
uniform = cupy.ElementwiseKernel(
    "uint64 key, uint64 counter",
    "T y",
    "const int size = 32 / sizeof(T); y = to_uniform<T>(philox(key, counter + i / size), i % size)",
    "anygrad_uniform",
    preamble=PHILOX_SOURCE,
)
segment_sum = cupy.ElementwiseKernel(
    "raw T values, raw int64 order, raw int64 starts, "
    "int64 segment_count, int64 count, int64 inner_size",
    "T y",
    """
    const long long segment = i / inner_size % segment_count;
    const long long base_index = i / inner_size / segment_count * count;
    double sum = 0;
    for (long long k = starts[segment]; k < starts[segment + 1]; ++k)
        sum += values[(base_index + order[k]) * inner_size + i % inner_size];
    y = sum
    """,
    "anygrad_segment_sum",
)
