"""Spectral normalization, which bounds the Lipschitz constant of a layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.nn.functional import normalize
from anygrad.nn.modules.conv import _ConvTranspose
from anygrad.nn.modules.module import Module
from anygrad.nn.parameter import Parameter

__all__ = ["spectral_norm"]

M = TypeVar("M", bound=Module)


@dataclass
class _SpectralNorm:
    name: str
    iteration_count: int
    eps: float
    dim: int
    # Restored after each call, so that no intermediate tensor escapes a compiled function.
    unnormalized_weight: Tensor

    def reshape_weight_to_matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.size(self.dim), -1)

    def normalize_vector(self, vector: Tensor) -> Tensor:
        return normalize(vector, dim=0, eps=self.eps)

    def set_normalized_weight(self, module: Module, args: Any) -> None:
        weight, u, v = (getattr(module, f"{self.name}_{suffix}") for suffix in ("orig", "u", "v"))
        matrix = self.reshape_weight_to_matrix(weight)
        with no_grad():
            for _ in range(self.iteration_count if module.training else 0):
                v.copy_(self.normalize_vector(u @ matrix))
                u.copy_(self.normalize_vector(matrix @ v))
        # Clone `u` and `v`: a second call may update them before this call's backward pass.
        setattr(module, self.name, weight / (u.clone() @ (matrix @ v.clone())))

    def restore_weight(self, module: Module, args: Any, output: Any) -> None:
        setattr(module, self.name, self.unnormalized_weight)


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide a parameter by its largest singular value during each call of `module`.

    The trainable parameter becomes `<name>_orig`. Between calls, `<name>` is its unnormalized
    value.

    Args:
        module: The module to modify in place.
        name: The name of the parameter.
        n_power_iterations: The number of power iterations per call in training mode.
        eps: The lower bound of the norms of the singular vectors.
        dim: The output dimension of the parameter; None selects 1 for a transposed convolution,
            otherwise 0.

    Returns:
        `module`.

    Raises:
        ValueError: If `name` is not a parameter, or `n_power_iterations` is less than 1.
    """
    if not isinstance(weight := getattr(module, name, None), Parameter):
        raise ValueError(
            f"{type(module).__name__} has no parameter {name!r}, or spectral_norm was already "
            "applied to it"
        )
    if n_power_iterations < 1:
        raise ValueError(f"n_power_iterations must be 1 or more, got {n_power_iterations}")
    if dim is None:
        dim = 1 if isinstance(module, _ConvTranspose) else 0
    norm = _SpectralNorm(name, n_power_iterations, eps, dim, weight.detach())
    for suffix, size in zip("uv", norm.reshape_weight_to_matrix(weight).shape, strict=True):
        module.register_buffer(
            f"{name}_{suffix}", norm.normalize_vector(weight.new_empty(size).normal_())
        )
    delattr(module, name)
    setattr(module, name, norm.unnormalized_weight)
    module.register_parameter(f"{name}_orig", weight)
    module.register_forward_pre_hook(norm.set_normalized_weight)
    module.register_forward_hook(norm.restore_weight, always_call=True)
    return module
