"""Emulates cuDNN ops on the host, using a launch plan's addresses, strides and workspaces."""

import ctypes
from types import SimpleNamespace

import numpy as np

import anygrad
from anygrad.core.context import disable_tracing
from anygrad.nn.functional.conv_ops import DECOMPOSITIONS
from anygrad_cupy.cudnn import calls
from anygrad_cupy.experimental import is_experimental_enabled
from anygrad_numpy.namespace import NumpyNamespace

PLAN = SimpleNamespace(workspace_bytes=1000)


def compute_attention(op, q, k, v, output=None, output_grad=None, logsumexp=None):
    scores = q @ k.mT * op.options.scale
    if op.options.is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    if op.name == "attention":
        logsumexp = np.logaddexp.reduce(scores, axis=-1)
        return np.exp(scores - logsumexp[..., None]) @ v, logsumexp
    weights = np.exp(scores - logsumexp[..., None])
    row_terms = (output * output_grad).sum(-1, keepdims=True)
    score_grad = weights * (output_grad @ v.mT - row_terms) * op.options.scale
    return score_grad @ k, score_grad.mT @ q, weights.mT @ output_grad


def compute_results(op, operands):
    """Return the results in float32."""
    operands = [x.astype(np.float32) for x in operands]
    if op.name not in DECOMPOSITIONS:
        return compute_attention(op, *operands)
    xp = anygrad.backend.resolve_backend("numpy").xp
    with disable_tracing():
        return (DECOMPOSITIONS[op.name](xp, *operands, *op.result_shapes, op.options),)


def map_view(view, get_address):
    dtype = np.dtype(view.buffer.dtype.name)
    address = get_address(view.buffer) + view.offset * dtype.itemsize
    assert address % calls.ALIGNMENT_BYTES == 0
    extent = 1 + int(np.dot(np.subtract(view.shape, 1), view.strides))
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    return np.ndarray(view.shape, dtype, memory, 0, np.multiply(view.strides, dtype.itemsize))


def run_extern_call(call, get_address):
    """Poison the workspace and the results first, to expose any overlap with an operand."""
    ctypes.memset(get_address(call.workspace), 0xFF, call.workspace.size)
    results = [map_view(view, get_address) for view in call.results]
    for result in results:
        result[...] = np.nan
    operands = [map_view(view, get_address) for view in call.operands]
    with np.errstate(all="ignore"):
        for result, values in zip(results, compute_results(call.op, operands), strict=True):
            result[...] = values
    ctypes.memset(get_address(call.workspace), 0xFF, call.workspace.size)


def emulate_cudnn(monkeypatch):
    """Make the numpy backend accept the ops that the cupy backend offers to cuDNN."""

    def supports_extern(xp, op, *operands):
        shapes, dtype = [x.shape for x in operands], operands[0].dtype.name
        return is_experimental_enabled() and calls.is_eligible(op, shapes, dtype)

    def run_extern(xp, op, *operands):
        specs = [calls.make_dense_spec(op, x.shape, x.dtype.name) for x in operands]
        pairs = zip(compute_results(op, operands), calls.make_call(op, specs).results, strict=True)
        return tuple(values.astype(spec.dtype) for values, spec in pairs)

    monkeypatch.setattr(NumpyNamespace, "supports_extern", supports_extern)
    monkeypatch.setattr(NumpyNamespace, "extern", run_extern)
