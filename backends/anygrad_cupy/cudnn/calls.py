"""Eligibility of ops for cuDNN, and the memory layouts of their operands and results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygrad.backend import Shape
from anygrad.backend.config import settings
from anygrad.backend.extern import AttentionOptions, ConvolutionOptions, ExternOp, TensorSpec
from anygrad.compiler.ir.strides import get_contiguous_strides, zero_singleton_strides

ALIGNMENT_BYTES = 16
# Below these sizes, generated kernels need fewer launches because they fuse with adjacent ops, and
# building a plan for each new shape would cost more than it saves.
MIN_CONVOLUTION_MAC_COUNT = {"float32": 2**26, "float16": 2**23, "bfloat16": 2**23}
MIN_ATTENTION_SCORE_COUNT = 2**21
_HALF_DTYPES = ("float16", "bfloat16")
_MAX_ELEMENT_COUNT = 2**31 - 1


class CudnnCall(NamedTuple):
    """Everything that a cuDNN plan depends on, which makes it the key of the plan cache."""

    op: ExternOp
    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    allows_tf32: bool
    is_deterministic: bool


def is_eligible(op: ExternOp, shapes: Sequence[Shape], dtype: str) -> bool:
    """Return whether to ask cuDNN for a plan for `op` on operands of `shapes`."""
    if op.name not in CONVOLUTION_ROLES and not isinstance(op.options, AttentionOptions):
        return False
    all_shapes = (*shapes, *op.result_shapes)
    if not all(0 < math.prod(shape) <= _MAX_ELEMENT_COUNT for shape in all_shapes):
        return False
    if isinstance(op.options, AttentionOptions):
        is_plain = not op.options.has_mask and not op.options.dropout_p
        if not is_plain or any(len(x) != 4 or x[:2] != shapes[0][:2] for x in shapes[:3]):
            return False
        score_count = math.prod(shapes[0][:-1]) * shapes[1][-2]
        return dtype in _HALF_DTYPES and score_count >= MIN_ATTENTION_SCORE_COUNT
    assert isinstance(op.options, ConvolutionOptions)
    x, w, y = (all_shapes[i] for i in CONVOLUTION_ROLES[op.name])
    mac_count = math.prod(y) * math.prod(w[1:])
    is_large = mac_count >= MIN_CONVOLUTION_MAC_COUNT.get(dtype, math.inf)
    return is_large and _has_symmetric_padding(op.options, x, w, y)


CONVOLUTION_ROLES = {
    "convolution": (0, 1, 2),
    "convolution_input_grad": (2, 1, 0),
    "convolution_weight_grad": (1, 2, 0),
}
"""The indices of the input, the weight and the output among an op's operands and its result."""


def _has_symmetric_padding(options: ConvolutionOptions, x: Shape, w: Shape, y: Shape) -> bool:
    """Return whether `padding_before` on both sides gives the same windows."""
    axes = zip(x[1:-1], w[1:-1], y[1:-1], *options[:3], strict=True)
    return all(
        (size + 2 * padding - (kernel_size - 1) * dilation - 1) // stride + 1 == output_size
        for size, kernel_size, output_size, stride, dilation, padding in axes
    )


def get_dim_order(op: ExternOp, ndim: int) -> Shape:
    """Return the axes of a dense operand or result, from outermost to innermost in memory."""
    if isinstance(op.options, AttentionOptions) and ndim == 4:
        return 0, 2, 1, 3  # Heads are adjacent in memory, as in the output of a projection.
    return tuple(range(ndim))


def make_dense_spec(op: ExternOp, shape: Shape, dtype: str) -> TensorSpec:
    return TensorSpec(shape, get_contiguous_strides(shape, get_dim_order(op, len(shape))), dtype)


def can_read(op: ExternOp, index: int, spec: TensorSpec, address: int) -> bool:
    """Return whether cuDNN can read operand `index` at `address` without a dense copy."""
    if address % ALIGNMENT_BYTES:
        return False
    strides = zero_singleton_strides(spec.shape, spec.strides)
    if strides == make_dense_spec(op, spec.shape, spec.dtype).strides:
        return True
    if not isinstance(op.options, AttentionOptions) or index >= 3:
        return False
    # The query, the key and the value may be views of one projection.
    outer_strides = [
        stride for size, stride in zip(spec.shape[:-1], strides, strict=False) if size > 1
    ]
    return strides[-1] == 1 and all(x > 0 and 2 * x % ALIGNMENT_BYTES == 0 for x in outer_strides)


def make_call(op: ExternOp, operands: Sequence[TensorSpec]) -> CudnnCall:
    """Return the call of `op` on `operands`, under the current precision settings."""
    dtype = operands[0].dtype
    dtypes = (dtype, "float32") if op.name == "attention" else (dtype,) * len(op.result_shapes)
    results = tuple(map(make_dense_spec, [op] * len(dtypes), op.result_shapes, dtypes))
    specs = tuple(x._replace(strides=zero_singleton_strides(x.shape, x.strides)) for x in operands)
    allows_tf32 = settings.is_tf32_allowed and dtype == "float32"
    return CudnnCall(op, specs, results, allows_tf32, settings.is_deterministic)
