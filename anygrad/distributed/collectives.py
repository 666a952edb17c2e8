"""PyTorch's tensor collectives. They write in place, are not differentiable, and can be compiled.

`src` and `dst` are global ranks, also within a group. A call is a no-op on ranks outside `group`.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import ParamSpec

from anygrad import ops
from anygrad.core.errors import ShapeError
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.distributed.functional_collectives import (
    CollectiveOp,
    all_to_all,
    broadcast_tensor,
    format_tensor_spec,
    gather_tensors,
    make_contiguous_spans,
)
from anygrad.distributed.process_group import ProcessGroup, resolve_group
from anygrad.distributed.reduce_ops import (
    ReduceOp,
    all_reduce_tensor,
    get_reduce_op_name,
    reduce_stacked,
)
from anygrad.ops.collective import run_collective

__all__ = [
    "Work", "barrier", "all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor",
    "gather", "scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all_single",
]  # fmt: skip

P = ParamSpec("P")


class Work:
    """The handle returned with `async_op=True`. The op is already complete or queued on the GPU."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Return immediately, because the op is already complete or queued.

        Args:
            timeout: Ignored.

        Returns:
            True.
        """
        return True

    def is_completed(self) -> bool:
        """Return True, because the op is already complete or queued on the GPU."""
        return True


def _wrap_collective(function: Callable[P, None]) -> Callable[P, Work | None]:
    """Handle `group` and `async_op`, and type-check each parameter annotated as `Tensor`."""
    signature = inspect.signature(function)
    tensor_parameter_names = [
        name for name, parameter in signature.parameters.items() if parameter.annotation == "Tensor"
    ]

    @functools.wraps(function)
    def call_collective(*args: P.args, **kwargs: P.kwargs) -> Work | None:
        arguments = signature.bind(*args, **kwargs).arguments
        for name in tensor_parameter_names:
            if not isinstance(arguments[name], Tensor):
                raise TypeError(
                    f"{function.__name__}: {name} must be a Tensor, got "
                    f"{Tensor._format_spec(arguments[name])}; wrap it in anygrad.tensor"
                )
        if resolve_group(arguments.get("group")).rank() < 0:
            return None
        with no_grad():
            function(*args, **kwargs)
        return Work() if arguments.get("async_op") else None

    return call_collective


def _check_tensor_list(
    name: str, tensors: Sequence[Tensor], reference: Tensor, group: ProcessGroup
) -> None:
    if len(tensors) != group.size() or not all(map(reference._has_same_spec, tensors)):
        raise ShapeError(
            f"{name} must contain {reference._format_spec()} for each of {group.size()} ranks, "
            f"got [{', '.join(map(Tensor._format_spec, tensors))}]"
        )


def _check_rooted_list(
    name: str, tensors: Sequence[Tensor], reference: Tensor, root: int, group: ProcessGroup
) -> None:
    if group.rank() == root:
        _check_tensor_list(name, tensors, reference, group)
    elif tensors:
        raise ValueError(
            f"{name} must be None on every rank except the root, rank {group.ranks[root]}"
        )


def _check_gathered_shape(name: str, gathered: Tensor, shard: Tensor, group: ProcessGroup) -> None:
    """Raise unless `gathered` is one `shard` per rank, stacked or concatenated on dimension 0."""
    world_size = group.size()
    valid_shapes = [(world_size, *shard._shape)]
    if shard.ndim:
        valid_shapes.append((world_size * shard._shape[0], *shard._shape[1:]))
    has_same_type = (gathered.dtype, gathered.device) == (shard.dtype, shard.device)
    if gathered._shape not in valid_shapes or not has_same_type:
        expected = " or ".join(format_tensor_spec(shard, shape) for shape in valid_shapes)
        raise ShapeError(
            f"{name} must be {expected} to hold {world_size} shards of "
            f"{format_tensor_spec(shard)}, got {format_tensor_spec(gathered)}"
        )


@_wrap_collective
def barrier(
    group: ProcessGroup | None = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
) -> None:
    """Block until every rank of `group` has called `barrier`.

    Args:
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.
        device_ids: Ignored: the barrier does not use a GPU.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    token = ops.zeros(1)
    run_collective(
        token, CollectiveOp(resolve_group(group), "synchronize at a barrier", token.backend)
    )


@_wrap_collective
def all_reduce(
    tensor: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Reduce `tensor` across the ranks, and store the result in it on every rank.

    Args:
        tensor: The input and output.
        op: The reduction.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        TypeError: If `op` does not support the dtype.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    call = f"all_reduce {format_tensor_spec(tensor)} by {get_reduce_op_name(op, tensor)}"
    tensor.copy_(all_reduce_tensor(tensor, op, resolve_group(group), call))


@_wrap_collective
def reduce(
    tensor: Tensor,
    dst: int,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Reduce `tensor` across the ranks, and store the result in it on rank `dst` only.

    Args:
        tensor: The input, and on rank `dst` the output.
        dst: The global rank that receives the result.
        op: The reduction.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        TypeError: If `op` does not support the dtype.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    group = resolve_group(group)
    is_root = group.get_group_rank(dst) == group.rank()
    call = f"reduce {format_tensor_spec(tensor)} by {get_reduce_op_name(op, tensor)} to rank {dst}"
    result = all_reduce_tensor(tensor, op, group, call)
    if is_root:
        tensor.copy_(result)


@_wrap_collective
def broadcast(
    tensor: Tensor, src: int, group: ProcessGroup | None = None, async_op: bool = False
) -> None:
    """Copy `tensor` from rank `src` to every other rank.

    Args:
        tensor: The input on rank `src`, and the output elsewhere.
        src: The global rank that sends.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    group = resolve_group(group)
    root = group.get_group_rank(src)
    result = broadcast_tensor(
        tensor, root, group, f"broadcast {format_tensor_spec(tensor)} from rank {src}"
    )
    if group.rank() != root:
        tensor.copy_(result)


@_wrap_collective
def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Copy every rank's `tensor` into `tensor_list` on every rank.

    Args:
        tensor_list: One output per rank, each with the shape, dtype and device of `tensor`.
        tensor: This rank's input. The shape must be equal on all ranks.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        ShapeError: If `tensor_list` does not match `tensor` or the group size.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    group = resolve_group(group)
    _check_tensor_list("tensor_list", tensor_list, tensor, group)
    stacked = gather_tensors(tensor, group, f"all_gather {format_tensor_spec(tensor)}")
    for target, row in zip(tensor_list, stacked.unbind(), strict=True):
        target.copy_(row)


@_wrap_collective
def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Copy every rank's `input_tensor` into `output_tensor` on every rank.

    Args:
        output_tensor: The output, shaped as the inputs stacked or concatenated on dimension 0.
        input_tensor: This rank's input.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        ShapeError: If `output_tensor` has the wrong shape, dtype or device.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    group = resolve_group(group)
    _check_gathered_shape("output_tensor", output_tensor, input_tensor, group)
    stacked = gather_tensors(input_tensor, group, f"all_gather {format_tensor_spec(input_tensor)}")
    output_tensor.copy_(stacked.reshape(output_tensor._shape))


@_wrap_collective
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int = 0,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Copy every rank's `tensor` into `gather_list` on rank `dst`.

    Args:
        tensor: This rank's input.
        gather_list: One output per rank on rank `dst`, and None elsewhere.
        dst: The global rank that receives.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        ShapeError: If `gather_list` does not match `tensor` or the group size.
        ValueError: If a rank other than `dst` passes `gather_list`.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    group, targets = resolve_group(group), gather_list or ()
    root = group.get_group_rank(dst)
    _check_rooted_list("gather_list", targets, tensor, root, group)
    stacked = gather_tensors(
        tensor, group, f"gather {format_tensor_spec(tensor)} to rank {dst}", root
    )
    for index, target in enumerate(targets):
        target.copy_(stacked[index])


@_wrap_collective
def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int = 0,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Copy item `i` of `scatter_list` on rank `src` into `tensor` on group rank `i`.

    Args:
        tensor: This rank's output.
        scatter_list: One input per rank on rank `src`, and None elsewhere.
        src: The global rank that sends.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        ShapeError: If `scatter_list` does not match `tensor` or the group size.
        ValueError: If a rank other than `src` passes `scatter_list`.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    group, inputs, count = resolve_group(group), scatter_list or (), tensor.numel()
    root = group.get_group_rank(src)
    _check_rooted_list("scatter_list", inputs, tensor, root, group)
    send_buffer = ops.stack(inputs) if inputs else tensor.new_zeros(0)
    send_spans = make_contiguous_spans([count if inputs else 0] * group.size())
    receive_counts = [count if index == root else 0 for index in range(group.size())]
    call = f"scatter {format_tensor_spec(tensor)} from rank {src}"
    tensor.copy_(
        all_to_all(send_buffer, send_spans, receive_counts, group, call).reshape(tensor._shape)
    )


@_wrap_collective
def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Reduce `input_list[i]` across the ranks into `output` on group rank `i`.

    Args:
        output: This rank's output.
        input_list: One input per rank, each with the shape, dtype and device of `output`.
        op: The reduction.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        ShapeError: If `input_list` does not match `output` or the group size.
        TypeError: If `op` does not support the dtype.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    _check_tensor_list("input_list", input_list, output, resolve_group(group))
    reduce_scatter_tensor(output, ops.stack(input_list), op, group)


@_wrap_collective
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Reduce shard `i` of `input` across the ranks into `output` on group rank `i`.

    Args:
        output: This rank's output.
        input: One shard per rank, stacked or concatenated on dimension 0.
        op: The reduction.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        ShapeError: If `input` has the wrong shape, dtype or device.
        TypeError: If `op` does not support the dtype.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    group = resolve_group(group)
    _check_gathered_shape("input", input, output, group)
    receive_counts = [output.numel()] * group.size()
    call = f"reduce_scatter {format_tensor_spec(output)} by {get_reduce_op_name(op, output)}"
    stacked = all_to_all(input, make_contiguous_spans(receive_counts), receive_counts, group, call)
    output.copy_(reduce_stacked(stacked.reshape(group.size(), *output._shape), op))


@_wrap_collective
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> None:
    """Split the rows of `input` among the ranks, and concatenate the received rows in `output`.

    Args:
        output: The received rows, in rank order.
        input: The rows to send, in rank order.
        output_split_sizes: The row count to receive from each rank. Defaults to equal counts.
        input_split_sizes: The row count to send to each rank. Defaults to equal counts.
        group: The process group. Defaults to all ranks.
        async_op: Whether to return a `Work` handle.

    Returns:
        A completed `Work` if `async_op` is true and this rank is in `group`, else None.

    Raises:
        ShapeError: If the split sizes, or the row shapes of `input` and `output`, do not match.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    group = resolve_group(group)
    send_spans = make_contiguous_spans(
        _count_elements_per_rank(input, input_split_sizes, group.size())
    )
    receive_counts = _count_elements_per_rank(output, output_split_sizes, group.size())
    row_spec = format_tensor_spec(input, input._shape[1:])
    if format_tensor_spec(output, output._shape[1:]) != row_spec:
        raise ShapeError(
            "input and output must have the same dtype, device and trailing dimensions, got "
            f"input {format_tensor_spec(input)} and output {format_tensor_spec(output)}"
        )
    result = all_to_all(
        input, send_spans, receive_counts, group, f"all_to_all_single rows of {row_spec}"
    )
    output.copy_(result.reshape(output._shape))


def _count_elements_per_rank(
    x: Tensor, split_sizes: Sequence[int] | None, world_size: int
) -> list[int]:
    row_counts = [int(count) for count in split_sizes or [len(x) // world_size] * world_size]
    if len(row_counts) != world_size or sum(row_counts) != len(x) or min(row_counts) < 0:
        raise ShapeError(
            f"cannot split {len(x)} rows among {world_size} ranks as {row_counts}; "
            f"pass {world_size} non-negative split sizes that sum to {len(x)}"
        )
    return [count * math.prod(x._shape[1:]) for count in row_counts]
