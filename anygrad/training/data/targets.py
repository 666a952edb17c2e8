"""Matches the shapes and dtypes of outputs and targets, and detects accidental broadcasting."""

from __future__ import annotations

import warnings
from typing import Any

from anygrad.core import pytree
from anygrad.core.errors import ShapeError
from anygrad.core.op import Node
from anygrad.core.stack_frames import find_user_frame
from anygrad.core.tensor import Tensor
from anygrad.ops.indexing import check_condition
from anygrad.training.data.dataframes import ColumnNames, format_names
from anygrad.training.data.loaders import BatchSource
from anygrad.training.metrics import BINARY_LOSSES, Metric, MetricSpec, matches_any_loss


def restore_row_axis(output: Any, target: Tensor, loss_spec: MetricSpec, ndims: list[int]) -> Any:
    """Return the output for a batch of one row, with the axis that a `squeeze()` has dropped.

    `ndims` has the rank of each output tensor for a larger batch, and is empty if that is unknown.
    """
    if ndims:
        pairs = zip(pytree.tree_leaves(output), ndims, strict=True)
        leaves = (x[None] if isinstance(x, Tensor) and x.ndim < ndim else x for x, ndim in pairs)
        return pytree.tree_unflatten(output, leaves)
    if not isinstance(output, Tensor) or 1 in output.shape:
        return output
    is_one_row = output.shape == target.shape[1:] or (output.ndim <= 1 and target.numel() == 1)
    return output[None] if loss_spec.is_built_in or is_one_row else output


def warn_unless_binary(loss_fn: Metric, source: BatchSource) -> None:
    """Warn of targets outside [0, 1], for which binary cross-entropy is unbounded below."""
    if not source.has_arrays or not matches_any_loss(loss_fn, BINARY_LOSSES):
        return
    if (targets := source.read_targets()).min() < 0 or targets.max() > 1:
        warnings.warn(
            f"binary cross-entropy requires targets from 0 to 1, got the range {targets.min():g} "
            f"to {targets.max():g}; encode the labels as 0 and 1, or use cross_entropy for more "
            "classes",
            stacklevel=find_user_frame()[1],
        )


def require_multiple_classes(output: Any, loss_spec: MetricSpec) -> None:
    if loss_spec.is_softmax and isinstance(output, Tensor) and output.shape[1:] == (1,):
        raise ShapeError(
            "cross_entropy of a single output is always 0, got output shape "
            f"{tuple(output.shape)}; return one logit per class, or use "
            "binary_cross_entropy_with_logits"
        )


def convert_pandas_target(
    output: Tensor, target: Tensor, names: ColumnNames, loss_spec: MetricSpec
) -> Tensor:
    """Convert the pandas columns `names` to the shape and dtype that the loss expects."""
    is_single_column = len(names) == 1
    if is_single_column and output.numel() == len(target):
        return _match_output_shape(output, target, loss_spec)
    if loss_spec.label_options is None or output.ndim != 2:
        return target
    if not is_single_column:
        return target.to(output.dtype)  # One-hot rows, as from `get_dummies`.
    if target.is_floating_point():
        message = f"column {format_names(names)} of the target must contain integer class labels"
        check_condition(target == target.round(), ValueError(message))
    return target.reshape(-1).long()


def _match_output_shape(output: Tensor, column: Tensor, loss_spec: MetricSpec) -> Tensor:
    """Reshape `column` for a built-in loss. A custom loss may expect either shape, so raise."""
    if column.shape != output.shape and not loss_spec.is_built_in:
        raise ShapeError(
            f"the output has shape {tuple(output.shape)} and the target column "
            f"{tuple(column.shape)}, so loss_fn could broadcast them to (N, N); target=[name] or "
            "dataframe[[name]] gives (N, 1), and target=name or dataframe[name] gives (N,). If "
            "loss_fn reshapes them itself, pass the targets as an array"
        )
    return column.reshape(output.shape)


def warn_if_broadcast(loss: Tensor, output: Any, target: Tensor) -> None:
    """Warn if the autograd graph shows that the loss broadcast `(N, 1)` and `(N,)` to `(N, N)`."""
    if not isinstance(output, Tensor) or {output.shape[1:], target.shape[1:]} != {(), (1,)}:
        return
    if (row_count := len(target)) < 2 or not isinstance(
        output_node := output._get_grad_target(), Node
    ):
        return
    pending, visited = [(loss._get_grad_target(), loss._shape)], set()
    while pending:
        node, shape = pending.pop()
        if (
            not isinstance(node, Node)
            or node.sequence_nr <= output_node.sequence_nr
            or node in visited
        ):
            continue
        visited.add(node)
        operands = [(edge.grad_target, edge.shape) for edge in node.next_edges]
        if shape == (row_count, row_count) and any(
            operand_shape == output._shape for _, operand_shape in operands
        ):
            warnings.warn(
                "loss_fn broadcasts an output and a target of shapes (N, 1) and (N,) to (N, N); "
                "reshape the targets to the output's shape",
                stacklevel=find_user_frame()[1],
            )
            return
        pending += operands
