"""Builds and executes cuDNN's plans, through NVIDIA's frontend package."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cudnn

from anygrad.backend import Shape
from anygrad.backend.extern import AttentionOptions, ConvolutionOptions, TensorSpec
from anygrad_cupy.cudnn.calls import CONVOLUTION_ROLES, CudnnCall

_MAX_CACHED_PLANS = 1024
_MAX_WORKSPACE_BYTES = 2**30
_DATA_TYPES = {
    "float32": cudnn.data_type.FLOAT,
    "float16": cudnn.data_type.HALF,
    "bfloat16": cudnn.data_type.BFLOAT16,
}


class Plan(NamedTuple):
    graph: Any
    tensors: Sequence[Any]  # The operands, and then the results.
    workspace_bytes: int


class Cudnn:
    """The plan cache of one device. `target` is `pygraph`'s `handle`, or device properties."""

    def __init__(self, **target: Any) -> None:
        self._target = target
        self._lock = threading.Lock()  # A cuDNN handle is not thread-safe.
        self.find_plan = lru_cache(_MAX_CACHED_PLANS)(self._build_plan)

    @classmethod
    def open_current_device(cls) -> Cudnn:
        return cls(handle=cudnn.create_handle())

    def define_graph(self, call: CudnnCall) -> tuple[Any, list[Any]]:
        """Return the validated graph of `call`, with its operands and results."""
        graph = cudnn.pygraph(
            io_data_type=_DATA_TYPES[call.operands[0].dtype],
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            **self._target,
        )
        options = call.op.options
        is_attention = isinstance(options, AttentionOptions)
        get_layout = _get_attention_layout if is_attention else _get_convolution_layout
        operands = [
            graph.tensor(*get_layout(spec), data_type=_DATA_TYPES[spec.dtype])
            for spec in call.operands
        ]
        if isinstance(options, AttentionOptions):
            results = _add_attention(graph, call, options, operands)
        else:
            assert isinstance(options, ConvolutionOptions)
            results = [_add_convolution(graph, call.op.name, options, operands)]
        for result, spec in zip(results, call.results, strict=True):
            dim, stride = get_layout(spec)
            result.set_output(True).set_dim(dim).set_stride(stride)
            result.set_data_type(_DATA_TYPES[spec.dtype])
        graph.validate()
        graph.build_operation_graph()
        return graph, [*operands, *results]

    def _build_plan(self, call: CudnnCall) -> Plan | None:
        """Return the plan that cuDNN's heuristics rank first, or None if it has none."""
        note = cudnn.numerical_note
        excluded = [note.DOWN_CONVERT_INPUTS, note.REDUCED_PRECISION_REDUCTION]
        if call.operands[0].dtype == "float32" and not call.allows_tf32:
            excluded.append(note.TENSOR_CORE)
        if call.is_deterministic:
            excluded.append(note.NONDETERMINISTIC)
        with self._lock:
            try:
                graph, tensors = self.define_graph(call)
                graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
                graph.deselect_numeric_notes(excluded)
                graph.deselect_workspace_greater_than(_MAX_WORKSPACE_BYTES)
                graph.check_support()
                graph.build_plans()
            except cudnn.cudnnGraphNotSupportedError:
                return None
            return Plan(graph, tensors, graph.get_workspace_size())

    def execute_plan(
        self, plan: Plan, addresses: Sequence[int], workspace: int, stream: int
    ) -> None:
        """Enqueue `plan` on `stream`. `addresses` are those of the operands and the results."""
        handle = self._target["handle"]
        with self._lock:
            cudnn.set_stream(handle=handle, stream=stream)
            arguments = dict(zip(plan.tensors, addresses, strict=True))
            plan.graph.execute(arguments, workspace, handle=handle)


def _get_attention_layout(spec: TensorSpec) -> tuple[Shape, Shape]:
    """Return cuDNN's four dimensions and strides. No stride may be 0."""
    if len(spec.shape) == 3:
        return (*spec.shape, 1), (*_get_row_major_strides(spec.shape), 1)
    extent = max(size * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
    return spec.shape, tuple(stride or extent for stride in spec.strides)


def _get_convolution_layout(spec: TensorSpec) -> tuple[Shape, Shape]:
    """Return a dense array's dimensions and strides with channels second. 1-D becomes 2-D."""
    shape = (spec.shape[0], 1, *spec.shape[1:]) if len(spec.shape) == 3 else spec.shape
    strides = _get_row_major_strides(shape)
    return (shape[0], shape[-1], *shape[1:-1]), (strides[0], strides[-1], *strides[1:-1])


def _get_row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _add_convolution(
    graph: Any, name: str, options: ConvolutionOptions, operands: list[Any]
) -> Any:
    """Add the node and return its result. cuDNN infers the groups from the channel counts."""
    x, w, y = ([*operands, None][index] for index in CONVOLUTION_ROLES[name])
    is_1d = len(options.stride) == 1
    geometry = {
        "padding": [0, *options.padding_before] if is_1d else list(options.padding_before),
        "stride": [1, *options.stride] if is_1d else list(options.stride),
        "dilation": [1, *options.dilation] if is_1d else list(options.dilation),
    }
    if y is None:
        return graph.conv_fprop(image=x, weight=w, **geometry)
    if x is None:
        return graph.conv_dgrad(loss=y, filter=w, **geometry)
    return graph.conv_wgrad(image=x, loss=y, **geometry)


def _add_attention(
    graph: Any, call: CudnnCall, options: AttentionOptions, operands: list[Any]
) -> Sequence[Any]:
    arguments = dict(zip(("q", "k", "v", "o", "dO", "stats"), operands, strict=False))
    arguments |= {"attn_scale": options.scale, "use_causal_mask": options.is_causal}
    if call.op.name == "attention":
        return graph.sdpa(generate_stats=True, **arguments)
    return graph.sdpa_backward(use_deterministic_algorithm=call.is_deterministic, **arguments)
