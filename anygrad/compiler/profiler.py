"""The report of `CompiledFunction.profile`: each kernel's time, throughput and source line."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from anygrad.compiler.ir.schedule import ExternCall, Loop, Matmul, ScheduleNode, describe_node

_MAX_DESCRIPTION_LENGTH = 90


class KernelTiming(NamedTuple):
    """The time of one kernel, which runs one schedule node."""

    node: ScheduleNode
    seconds: float


def format_profile(timings: Sequence[KernelTiming], call_seconds: float) -> str:
    """Return a table of `timings`, slowest first. `call_seconds` is used if there are none."""
    if not timings:
        return f"The call took {call_seconds * 1e6:,.1f} us. Its executable times no single kernel."
    total_seconds = sum(timing.seconds for timing in timings)
    rows = [("Time, us", "Share", "Throughput", "Source", "Kernel")]
    rows += [
        (
            f"{seconds * 1e6:,.1f}",
            f"{seconds / total_seconds:.1%}",
            _format_throughput(node, seconds),
            _format_source(node),
            describe_node(node)[:_MAX_DESCRIPTION_LENGTH],
        )
        for node, seconds in sorted(timings, key=lambda timing: -timing.seconds)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([*map(str.rjust, row[:3], widths), row[3].ljust(widths[3]), row[4]])
        for row in rows
    ]
    return "\n".join([*lines, f"{len(timings)} kernels took {total_seconds * 1e6:,.1f} us"])


def _format_source(node: ScheduleNode) -> str:
    locations = (buffer.source_location for buffer in (*node.writes, *node.reads))
    return os.path.basename(next(filter(None, locations), ""))


def _format_throughput(node: ScheduleNode, seconds: float) -> str:
    if mac_count := count_macs(node):
        return f"{2 * mac_count / seconds / 1e9:.1f} GFLOP/s"
    return f"{count_bytes(node) / seconds / 1e9:.1f} GB/s"


def count_bytes(node: ScheduleNode) -> int:
    """Return the bytes that `node` reads plus those that it writes, counting each element once."""
    if isinstance(node, ExternCall):
        views = (*node.operands, *node.results)
        return sum(min(math.prod(x.shape), x.buffer.size) * x.buffer.dtype.itemsize for x in views)
    max_size = math.inf
    if isinstance(node, Loop):
        max_size = node.size * max((math.prod(x.data.shape) for x in node.reductions), default=1)
    buffers = [*set(node.reads), *set(node.writes)]
    return int(sum(min(buffer.size, max_size) * buffer.dtype.itemsize for buffer in buffers))


def count_macs(node: ScheduleNode) -> int:
    """Return the multiply-adds of the textbook algorithm, or 0 for a memory-bound kernel."""
    if isinstance(node, Matmul):
        return node.mac_count
    if not isinstance(node, ExternCall):
        return 0
    name, shapes = node.op.name, [view.shape for view in (*node.operands, *node.results)]
    if name.startswith("convolution"):
        output_shape = node.results[0].shape if name == "convolution" else shapes[0]
        weight_shape = node.results[0].shape if name == "convolution_weight_grad" else shapes[1]
        return math.prod(output_shape) * math.prod(weight_shape[1:])
    if name.startswith("attention"):
        query, key, value = shapes[:3]
        score_count = math.prod(query[:-1]) * key[-2]
        return score_count * (query[-1] + value[-1]) * (1 if name == "attention" else 2)
    if name.startswith("rnn"):
        return node.results[0].shape[0] * math.prod(shapes[0])
    if name == "matmul":
        return math.prod(node.results[0].shape) * shapes[0][-1]
    return 0
