"""The base class of distributions."""

from __future__ import annotations

from collections.abc import Sequence

from anygrad.core.tensor import Size, Tensor
from anygrad.ops.indexing import check_condition


class Distribution:
    """The base class of a batch of distributions.

    Args:
        batch_shape: The shape of the batch.
        validate_args: Whether to check parameters and values; None selects True.
    """

    event_shape = Size()

    def __init__(self, batch_shape: Sequence[int] = (), validate_args: bool | None = None) -> None:
        self.batch_shape, self._validate_args = Size(batch_shape), validate_args is not False

    def _check_constraint(self, condition: Tensor, requirement: str) -> None:
        if self._validate_args:
            check_condition(condition, ValueError(f"{type(self).__name__} needs {requirement}"))
