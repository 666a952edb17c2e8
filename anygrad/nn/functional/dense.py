"""Dense functions other than `linear`."""

from __future__ import annotations

from anygrad import ops
from anygrad.backend import Bounds
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops.blas import linear
from anygrad.ops.convert import Operand, convert_operand, convert_operands
from anygrad.ops.indexing import check_integer_bounds

__all__ = ["bilinear", "one_hot"]


def bilinear(input1: Operand, input2: Operand, weight: Operand, bias: Operand = None) -> Tensor:
    """Compute `input1 @ weight[k] @ input2 + bias[k]` for each output feature `k`.

    Args:
        input1: Shape `(..., I)`.
        input2: Shape `(..., J)`.
        weight: Shape `(K, I, J)`.
        bias: Shape `(K,)`, or None.

    Returns:
        A tensor of shape `(..., K)`.

    Raises:
        ShapeError: If the shapes are incompatible.
    """
    a, b, w = convert_operands(input1, input2, weight)
    if (
        w.ndim != 3
        or (*a._shape[-1:], *b._shape[-1:]) != w._shape[1:]
        or a._shape[:-1] != b._shape[:-1]
    ):
        raise ShapeError(
            "bilinear needs inputs (..., I) and (..., J) for a weight (K, I, J), "
            f"got {a._shape}, {b._shape} and {w._shape}"
        )
    result = (linear(b, w.flatten(0, 1)).unflatten(-1, w._shape[:2]) * a.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def make_label_bounds(class_count: int) -> Bounds:
    message = (
        f"class label {{}} is out of range: {class_count} classes have labels 0 to "
        f"{class_count - 1}"
    )
    return Bounds(0, class_count, message)


def one_hot(tensor: Operand, num_classes: int = -1) -> Tensor:
    """Encode class labels as one-hot vectors.

    Args:
        tensor: Integer class labels.
        num_classes: The number of classes; -1 infers it from the largest label. Pass it explicitly
            in a compiled function.

    Returns:
        An int64 tensor of shape `(*tensor.shape, num_classes)`.

    Raises:
        IndexError: If a label is out of range.
        TypeError: If the labels are not integers.
        ValueError: If `tensor` is empty and `num_classes` is -1.
    """
    labels = convert_operand(tensor)
    if num_classes == -1:
        if not labels.numel():
            raise ValueError(
                "one_hot cannot infer num_classes from an empty tensor; pass num_classes"
            )
        num_classes = max(int(labels.max()) + 1, 1)
    classes = ops.arange(num_classes, device=labels.backend)
    return (
        check_integer_bounds(labels, make_label_bounds(num_classes)).unsqueeze(-1) == classes
    ).long()
