"""The input and unit dimensions of each layer's weight."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias, Unpack

from anygrad import nn
from anygrad.core.tensor import Tensor
from anygrad.optim.penalties import PENALTY_DEFAULTS, Penalties

SliceKind: TypeAlias = Literal["inputs", "units"]


class LayerWeight(NamedTuple):
    """A weight and, if known, the layer that owns it."""

    name: str
    tensor: Tensor
    layer: nn.Module | None = None

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.layer, nn.Embedding | nn.EmbeddingBag)

    @property
    def has_inputs_first(self) -> bool:
        return self.is_embedding or (
            self._is_conv_kernel and getattr(self.layer, "transposed", False)
        )

    @property
    def group_count(self) -> int:
        """The `groups` of a convolution: each block of dim 0 has its own channels along dim 1."""
        return getattr(self.layer, "groups", 1) if self._is_conv_kernel else 1

    @property
    def _is_conv_kernel(self) -> bool:
        return self.tensor.ndim > 2 and hasattr(self.layer, "in_channels")

    def has_slices(self, by: str) -> bool:
        """Return whether one dimension indexes the inputs or units, as `by` selects.

        In a grouped convolution only dim 0 does, but in a depthwise one it indexes both.
        """
        is_depthwise = self.group_count > 1 and self.tensor.shape[:2] == (self.group_count, 1)
        return (by == "inputs") == self.has_inputs_first or self.group_count == 1 or is_depthwise

    def get_slice_dim(self, by: str) -> int:
        """Return the dimension that indexes the inputs or units, as `by` selects."""
        check_slice_kind(by)
        if not self.has_slices(by):
            raise ValueError(
                f"{self.name} is a convolution with groups={self.group_count}, so no dimension "
                f"indexes its {by}; pass by={'units' if by == 'inputs' else 'inputs'!r}, "
                "which slices along dim 0"
            )
        is_first_dim = (by == "inputs") == self.has_inputs_first or self.group_count != 1
        return 0 if is_first_dim else 1


def check_slice_kind(by: str) -> None:
    if by not in ("inputs", "units"):
        raise ValueError(f"by must be 'inputs' or 'units', got {by!r}")


def get_layer_weights(model: nn.Module) -> list[LayerWeight]:
    """Return each of `Module.weights` with its layer. A tied weight gets its first owner."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Module, got {type(model).__name__}")
    layers = dict(model.named_modules())
    weights = set(nn.Module.weights(model))
    return [
        LayerWeight(name, parameter, layers.get(name.rpartition(".")[0]))
        for name, parameter in model.named_parameters()
        if parameter in weights
    ]


def parameter_groups(
    model: nn.Module,
    *,
    by: SliceKind = "inputs",
    weight_decay: float | None = None,
    **penalties: Unpack[Penalties],
) -> list[dict[str, Any]]:
    """Build optimizer parameter groups that penalize the weights but not the biases.

    The weights inherit any other penalty from the optimizer. `max_norm` bounds each unit's weights,
    or each embedding vector.

    Args:
        model: The model whose parameters are grouped.
        by: Whether `group_lasso` removes whole `"inputs"` or `"units"`, in any weight layout.
        weight_decay: The weight decay of the weights, or None to inherit the optimizer's.
        **penalties: The options in `optim.Penalties`, applied to the weights.

    Returns:
        The groups of weights, followed by one group of unpenalized biases.

    Raises:
        TypeError: If `model` is not a module, or a keyword is unknown.
        ValueError: If `by` is invalid, or a grouped convolution has no such slices.
    """
    check_slice_kind(by)
    if unknown := sorted(penalties.keys() - PENALTY_DEFAULTS.keys()):
        raise TypeError(f"parameter_groups got an unexpected keyword argument {unknown[0]!r}")
    options = {**penalties} if weight_decay is None else {"weight_decay": weight_decay, **penalties}
    weights_by_dims: dict[tuple[tuple[str, int], ...], list[Tensor]] = {}
    for weight in get_layer_weights(model):
        slice_kinds = {"group_lasso": by, "max_norm": "inputs" if weight.is_embedding else "units"}
        dims = tuple(
            (f"{name}_dim", weight.get_slice_dim(slice_kind))
            for name, slice_kind in slice_kinds.items()
            # A grouped convolution may lack such slices, which matters only if they are used.
            if f"{name}_dim" not in options and (options.get(name) or weight.has_slices(slice_kind))
        )
        weights_by_dims.setdefault(dims, []).append(weight.tensor)
    groups = [
        {"params": tensors, **options, **dict(dims)} for dims, tensors in weights_by_dims.items()
    ]
    return [*groups, {"params": nn.Module.biases(model), "weight_decay": 0.0, **PENALTY_DEFAULTS}]
