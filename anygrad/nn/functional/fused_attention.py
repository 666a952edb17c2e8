"""Attention as one op, which saves statistics of each row of scores instead of the row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from anygrad.backend import DType, Namespace, Shape, dtypes
from anygrad.backend.extern import AttentionOptions, ExternOp
from anygrad.core.autocast_state import NO_AUTOCAST
from anygrad.core.context import context
from anygrad.core.grad_mode import no_grad
from anygrad.core.multi_output import make_edge, record_multi_output_op
from anygrad.core.op import Node, create_leaf, save_operand
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.ops.autograd import grad
from anygrad.ops.convert import cast_tensor, upcast_half
from anygrad.ops.random import regenerate_samples, reserve_samples, use_rank_local_rng

Decomposition: TypeAlias = Callable[
    [Tensor, Tensor, Tensor, Tensor | None, AttentionOptions, Tensor | None], Tensor
]
"""Maps `(query, key, value, mask, options, dropout_gains)` to the output."""

_OPERAND_NAMES = ("query", "key", "value")
MIN_RECOMPUTED_SCORE_COUNT = 2**21
_MAX_COPIED_MASK_NUMEL = 2**20
_NUMBER_TYPES = (int, float, np.floating)


def try_fused_attention(
    operands: Sequence[Tensor],
    mask: Tensor | None,
    options: AttentionOptions,
    decompose: Decomposition,
    has_grouped_heads: bool = False,
) -> Tensor | None:
    """Return the output for `(query, key, value)`, or None if the caller should decompose it.

    `decompose` computes the same output from primitives. The backward pass uses it where the
    backward kernel does not apply: for higher-order gradients, and under `vmap`. Both passes of a
    large eager call without a kernel use it too, so that the tape holds no weights.
    """
    query, key, _ = operands
    # A traced scalar, or a tensor, may differ between calls.
    if not all(issubclass(type(x), _NUMBER_TYPES) for x in (options.scale, options.dropout_p)):
        return None
    options = options._replace(
        scale=float(options.scale),
        dropout_p=float(options.dropout_p),
        is_compiled=_get_namespace(query).is_compiled,
    )
    key_batch_shape = _get_key_batch_shape(operands, has_grouped_heads)
    if key_batch_shape is None or not (mask is None or _is_mask_supported(mask, query, key)):
        return None
    operands = [
        query,
        *(
            x if x._shape[:-2] == key_batch_shape else x.expand(*key_batch_shape, -1, -1)
            for x in operands[1:]
        ),
    ]
    if _has_forward_kernel(operands, mask, options):
        return _run_forward(operands, mask, options, decompose)
    if query.dtype.is_half:
        zero = query.new_zeros((), dtype=dtypes.float32)
        if _has_forward_kernel([zero.expand(x._shape) for x in operands], mask, options):
            output = _run_forward([upcast_half(x) for x in operands], mask, options, decompose)
            return cast_tensor(output, query.dtype)
    is_large = math.prod(query._shape[:-1]) * key._shape[-2] >= MIN_RECOMPUTED_SCORE_COUNT
    if is_large and context.tracer is None and context.grad_enabled and not has_grouped_heads:
        return _run_forward(operands, mask, options, decompose, has_kernel=False)
    return None


def _is_broadcastable(shape: Shape, target: Shape) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, expected) for size, expected in sizes)


def _get_key_batch_shape(operands: Sequence[Tensor], has_grouped_heads: bool) -> Shape | None:
    """Return the batch shape to expand the key and the value to, or None if there is none."""
    expected, key_shape, value_shape = [x._shape[:-2] for x in operands]
    if key_shape == value_shape == expected:
        return expected
    if key_shape and (has_grouped_heads or key_shape[-1] == 1):
        expected = (*expected[:-1], key_shape[-1])[: len(expected)]
    is_valid = _is_broadcastable(key_shape, expected) and _is_broadcastable(value_shape, expected)
    return expected if is_valid else None


def _is_mask_supported(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    if mask.dtype is not dtypes.bool and not mask.is_floating_point():
        return False
    if context.grad_enabled and mask.requires_grad:
        return False
    return _is_broadcastable(mask._shape, (*query._shape[:-1], key._shape[-2]))


def _make_forward_op(operands: Sequence[Tensor], options: AttentionOptions) -> ExternOp:
    query, _, value = operands
    rows = query._shape[:-1]
    statistics_shape = rows if query.dtype.is_half else (*rows, 2)
    return ExternOp("attention", options, ((*rows, value._shape[-1]), statistics_shape))


def _has_forward_kernel(
    operands: Sequence[Tensor], mask: Tensor | None, options: AttentionOptions
) -> bool:
    op = _make_forward_op(operands, options)
    return _supports_extern(op, operands if mask is None else (*operands, mask))


def _prepare_mask(mask: Tensor, dtype: DType, is_saved: bool) -> Tensor:
    """Return `mask` as a boolean or `dtype` tensor. A small saved mask is a private copy."""
    if mask.dtype not in (dtypes.bool, dtype):
        mask = cast_tensor(mask, dtype)
    elif is_saved and mask.numel() <= _MAX_COPIED_MASK_NUMEL:
        mask = mask.clone()
    return mask if mask.ndim else mask.unsqueeze(0)


def _make_optional_operands(
    query: Tensor, mask: Tensor | None, stream: tuple[int, ...]
) -> list[Tensor]:
    """Return the trailing operands of both extern ops: the mask and the dropout stream."""
    stream_operands = [
        create_leaf(query.backend, lambda xp, x: xp.full((), x, dtype=xp.int64), x) for x in stream
    ]
    return stream_operands if mask is None else [mask, *stream_operands]


def _call_forward_kernel(
    operands: Sequence[Tensor], mask: Tensor | None, saved: dict[str, Any]
) -> list[Tensor]:
    inputs = [*operands, *_make_optional_operands(operands[0], mask, saved["stream"])]
    return _call_extern(_make_forward_op(operands, saved["options"]), inputs)


def _run_forward(
    operands: Sequence[Tensor],
    mask: Tensor | None,
    options: AttentionOptions,
    decompose: Decomposition,
    has_kernel: bool = True,
) -> Tensor:
    query, key, _ = operands
    edges = {i: x for i, x in enumerate(map(make_edge, operands)) if x is not None}
    is_recorded = context.grad_enabled and bool(edges)
    tensors = dict(zip(_OPERAND_NAMES, operands, strict=True))
    if mask is not None:
        dtype = dtypes.promote_types(query.dtype, dtypes.float32)
        mask = tensors["mask"] = _prepare_mask(mask, dtype, is_recorded)
    stream: tuple[int, ...] = ()
    if options.dropout_p:
        with use_rank_local_rng():
            stream = reserve_samples((*query._shape[:-1], key._shape[-2]), dtypes.float32)
    saved: dict[str, Any] = {"options": options, "decompose": decompose, "stream": stream}
    if has_kernel:
        output, statistics = _call_forward_kernel(operands, mask, saved)
        tensors |= {"output": output, "statistics": statistics}
    else:
        saved["autocast"] = context.autocast
        with no_grad():
            output = _run_decomposition(operands, mask, saved)
    if is_recorded:
        saved |= {name: save_operand(x) for name, x in tensors.items()} | {"indices": tuple(edges)}
        record_multi_output_op(
            "attention", _compute_grads, [*edges.values()], {0: output}, operands, saved
        )
    return output


def _compute_grads(
    node: Node, grads: dict[int, Tensor], edge_indices: list[int]
) -> Sequence[Tensor]:
    saved, tensors = node.saved, {}
    assert saved is not None
    for name in (*_OPERAND_NAMES, "mask"):
        if name in saved:
            saved[name].check_version("attention")
            tensors[name] = saved[name].to_tensor(saved[name].grad_target)
    operands, mask = [tensors[name] for name in _OPERAND_NAMES], tensors.get("mask")
    indices = [saved["indices"][edge_index] for edge_index in edge_indices]
    create_graph, outer_autocast = context.grad_enabled, context.autocast
    if not create_graph and "statistics" in saved:
        op = ExternOp("attention_backward", saved["options"], tuple(x._shape for x in operands))
        output, statistics = (saved[name].to_tensor(None) for name in ("output", "statistics"))
        inputs = [*operands, output, grads[0], statistics]
        inputs += _make_optional_operands(operands[0], mask, saved["stream"])
        if _supports_extern(op, inputs):
            if saved["output"].version != saved["output"].storage.version:  # Changed in place.
                inputs[len(operands)], _ = _call_forward_kernel(operands, mask, saved)
            results = _call_extern(op, inputs)
            return [results[index] for index in indices]
    context.grad_enabled, context.autocast = True, saved.get("autocast", NO_AUTOCAST)
    try:
        # One view per operand keeps the gradients separate if operands are the same tensor.
        views = [x.view_as(x) for x in operands]
        output = _run_decomposition(views, mask, saved)
    finally:
        context.grad_enabled, context.autocast = create_graph, outer_autocast
    return grad(output, [views[index] for index in indices], grads[0], create_graph=create_graph)


def _run_decomposition(
    operands: Sequence[Tensor], mask: Tensor | None, saved: dict[str, Any]
) -> Tensor:
    (query, key, value), options, stream = operands, saved["options"], saved["stream"]
    gains = _regenerate_gains(query, key, stream, options.dropout_p) if stream else None
    decompose: Decomposition = saved["decompose"]
    return decompose(query, key, value, mask, options, gains)


def _regenerate_gains(query: Tensor, key: Tensor, stream: tuple[int, int], p: float) -> Tensor:
    """Return the factors that dropout applies to the weights, from the reserved `stream`."""
    shape = (*query._shape[:-1], key._shape[-2])
    keep_mask = regenerate_samples(query.backend, stream, shape, dtypes.float32) >= p
    return cast_tensor(keep_mask, query.dtype) * (1 / (1 - p) if p < 1 else 0.0)


def _get_namespace(x: Tensor) -> Namespace:
    return x.backend.xp if context.tracer is None else context.tracer.get_namespace(x.backend)


def _supports_extern(op: ExternOp, operands: Sequence[Tensor]) -> bool:
    backend, xp = operands[0].backend, _get_namespace(operands[0])
    if any(x.backend is not backend for x in operands):
        return False
    return bool(backend.call(xp.supports_extern, op, *[x._read_array() for x in operands]))


def _call_extern(op: ExternOp, operands: Sequence[Tensor]) -> list[Tensor]:
    backend, xp = operands[0].backend, _get_namespace(operands[0])
    results = backend.call(xp.extern, op, *[x._read_array() for x in operands])
    return [wrap_storage(make_storage(backend, x)) for x in results]
