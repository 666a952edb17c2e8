"""Tensor contractions, decomposed into pairwise matmuls."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand, cast_tensor, convert_operands, promote_operands
from anygrad.ops.diagonals import diagonal
from anygrad.ops.shape import normalize_dims, permute, reshape

__all__ = ["einsum", "tensordot", "inner"]

Label: TypeAlias = str | int
"""A subscript letter, or the negative index of a dimension covered by the ellipsis."""


class _EinsumOperand(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def collapse_repeated_labels(self) -> _EinsumOperand:
        for first, second in itertools.combinations(range(len(self.labels)), 2):
            if (label := self.labels[first]) == self.labels[second]:
                if self.tensor._shape[first] != self.tensor._shape[second]:
                    raise ShapeError(
                        f"einsum: repeated subscript {label!r} requires equal sizes, got shape "
                        f"{self.tensor._shape}"
                    )
                other_labels = [x for i, x in enumerate(self.labels) if i not in (first, second)]
                merged = _EinsumOperand(
                    diagonal(self.tensor, 0, first, second), [*other_labels, label]
                )
                return merged.collapse_repeated_labels()
        return self

    def sum_to_labels(self, required_labels: set[Label]) -> _EinsumOperand:
        axes = [axis for axis, label in enumerate(self.labels) if label not in required_labels]
        total = cast_tensor(self.tensor.sum(axes), self.tensor.dtype) if axes else self.tensor
        return _EinsumOperand(total, [label for label in self.labels if label in required_labels])

    def permute_to_labels(self, labels: Sequence[Label]) -> Tensor:
        return permute(self.tensor, list(map(self.labels.index, labels)))


def _contract_pair(
    a: _EinsumOperand, b: _EinsumOperand, required_labels: set[Label], sizes: dict[Label, int]
) -> _EinsumOperand:
    a, b = (
        a.sum_to_labels(required_labels | set(b.labels)),
        b.sum_to_labels(required_labels | set(a.labels)),
    )
    batch = [label for label in a.labels if label in b.labels and label in required_labels]
    contracted = [label for label in a.labels if label not in required_labels]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def reshape_to_matrices(
        operand: _EinsumOperand, row_labels: list[Label], column_labels: list[Label]
    ) -> Tensor:
        matrix_shape = [
            math.prod(sizes[label] for label in group) for group in (row_labels, column_labels)
        ]
        return reshape(
            operand.permute_to_labels(batch + row_labels + column_labels),
            [*(sizes[label] for label in batch), *matrix_shape],
        )

    lhs, rhs = reshape_to_matrices(a, rows, contracted), reshape_to_matrices(b, contracted, columns)
    labels = batch + rows + columns
    product = lhs @ rhs if contracted else lhs * rhs
    return _EinsumOperand(reshape(product, [sizes[label] for label in labels]), labels)


def _parse_subscripts(subscripts: str, ndim: int) -> list[Label]:
    before, ellipsis, after = subscripts.partition("...")
    ellipsis_ndim = ndim - len(before) - len(after)
    if ellipsis_ndim < 0 or (ellipsis_ndim and not ellipsis):
        raise ShapeError(
            f"einsum: subscripts {subscripts!r} do not match an operand with {ndim} dimensions"
        )
    return [*before, *range(-ellipsis_ndim, 0), *after]


def _parse_equation(
    equation: str, tensors: list[Tensor]
) -> tuple[list[_EinsumOperand], list[Label]]:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    input_subscripts = inputs.split(",")
    if not all(
        re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", subscripts)
        for subscripts in (*input_subscripts, output)
    ):
        raise ValueError(
            f"einsum cannot parse equation {equation!r}; expected a form such as 'bij,bjk->bik'"
        )
    if len(input_subscripts) != len(tensors):
        raise ValueError(
            f"einsum: equation {equation!r} requires {len(input_subscripts)} operands, got "
            f"{len(tensors)}"
        )
    einsum_operands = [
        _EinsumOperand(x, _parse_subscripts(subscripts, x.ndim))
        for subscripts, x in zip(input_subscripts, tensors, strict=True)
    ]
    label_counts = Counter(label for operand in einsum_operands for label in operand.labels)
    if not arrow:
        output = "..." + "".join(
            sorted(x for x in label_counts if isinstance(x, str) and label_counts[x] == 1)
        )
    ellipsis_ndim = sum(isinstance(label, int) for label in label_counts) if "..." in output else 0
    labels = _parse_subscripts(output, len(output.replace(".", "")) + ellipsis_ndim)
    if len(set(labels) & label_counts.keys()) != len(labels):
        raise ValueError(
            f"einsum: each output subscript of {equation!r} must be unique and occur in an input"
        )
    return [operand.collapse_repeated_labels() for operand in einsum_operands], labels


def _convert_sublist_format(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert the form `einsum(a, [0, 1], b, [1, 2], [0, 2])` to an equation and tensors."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def format_sublist(sublist: Sequence[Any]) -> str:
        return "".join("..." if item is ... else letters[item] for item in sublist)

    output = f"->{format_sublist(args[-1])}" if len(args) % 2 else ""
    return ",".join(map(format_sublist, args[1::2])) + output, *args[:-1:2]


def einsum(*args: Any) -> Tensor:
    """Evaluate an Einstein summation, such as `einsum("bij,bjk->bik", a, b)`.

    Operands are contracted in pairs; the pair with the smallest result is contracted first.

    Args:
        *args: An equation and its operands, or operands that alternate with lists of integer
            subscripts, optionally followed by the output list.

    Returns:
        The contracted tensor.

    Raises:
        ValueError: If the equation is malformed or does not match the number of operands.
        ShapeError: If the subscripts do not match the operands' ranks or sizes.
    """
    if len(args) < 2:
        raise ValueError(
            f"einsum requires an equation and at least one tensor, got {len(args)} argument(s)"
        )
    equation, *operands = args if isinstance(args[0], str) else _convert_sublist_format(args)
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    einsum_operands, output = _parse_equation(
        equation, promote_operands("einsum", *convert_operands(*operands))
    )
    sizes: dict[Label, int] = {}
    for x, labels in einsum_operands:
        for label, size in zip(labels, x._shape, strict=True):
            if (previous_size := sizes.get(label, 1)) not in (1, size) and size != 1:
                name = label if isinstance(label, str) else "..."
                raise ShapeError(
                    f"einsum: subscript {name!r} has sizes {previous_size} and {size} in "
                    f"{equation!r}; they must be equal or 1"
                )
            sizes[label] = size if previous_size == 1 else previous_size
    einsum_operands = [
        _EinsumOperand(x.expand([sizes[label] for label in labels]), labels)
        for x, labels in einsum_operands
    ]

    def get_required_labels(pair: tuple[int, int]) -> set[Label]:
        return set(output).union(
            *(t.labels for i, t in enumerate(einsum_operands) if i not in pair)
        )

    def compute_result_numel(pair: tuple[int, int]) -> int:
        labels = {label for i in pair for label in einsum_operands[i].labels}
        return math.prod(sizes[label] for label in labels & get_required_labels(pair))

    while len(einsum_operands) > 1:
        i, j = pair = min(
            itertools.combinations(range(len(einsum_operands)), 2), key=compute_result_numel
        )
        einsum_operands[i] = _contract_pair(
            einsum_operands[i], einsum_operands[j], get_required_labels(pair), sizes
        )
        del einsum_operands[j]
    return einsum_operands[0].sum_to_labels(set(output)).permute_to_labels(output)


def tensordot(a: Operand, b: Operand, dims: Any = 2) -> Tensor:
    """Contract `a` and `b` over `dims`.

    Args:
        a: The first operand.
        b: The second operand.
        dims: The number of trailing dimensions of `a` and leading dimensions of `b`, or two lists
            of dimensions.

    Returns:
        A tensor with the remaining dimensions of `a`, then those of `b`.

    Raises:
        ShapeError: If `dims` is invalid for the operands, or the contracted sizes do not match.
    """
    x, y = convert_operands(a, b)
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    if isinstance(dims, int):
        if not 0 <= dims <= min(x.ndim, y.ndim):
            raise ShapeError(
                f"tensordot requires dims in [0, {min(x.ndim, y.ndim)}] for shapes {x._shape} and "
                f"{y._shape}, got dims={dims}"
            )
        dims = range(-dims, 0), range(dims)
    a_axes, b_axes = normalize_dims(dims[0], x.ndim), normalize_dims(dims[1], y.ndim)
    if len(a_axes) != len(b_axes):
        raise ShapeError(f"tensordot requires two dimension lists of equal length, got dims={dims}")
    labels = [a_axes[b_axes.index(i)] if i in b_axes else x.ndim + i for i in range(y.ndim)]
    return einsum(x, range(x.ndim), y, labels)


def inner(input: Operand, other: Operand) -> Tensor:
    """Contract the last dimensions of two tensors. A 0-d operand scales the other.

    Args:
        input: The first operand.
        other: The second operand.

    Returns:
        A tensor of shape `input.shape[:-1] + other.shape[:-1]`.

    Raises:
        ShapeError: If the last dimensions differ.
    """
    a, b = convert_operands(input, other)
    if a.ndim and b.ndim and a._shape[-1] != b._shape[-1]:
        raise ShapeError(
            f"inner requires equal last dimensions, got shapes {a._shape} and {b._shape}"
        )
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b
