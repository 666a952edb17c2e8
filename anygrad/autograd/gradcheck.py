"""Gradient checks against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import dtypes
from anygrad.core import pytree
from anygrad.core.grad_mode import enable_grad
from anygrad.core.tensor import Tensor
from anygrad.ops.autograd import grad
from anygrad.ops.creation import tensor
from anygrad.ops.random import Generator, rand_like


class GradcheckError(RuntimeError):
    """An analytical gradient does not match its finite-difference estimate."""


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Compare the full Jacobian of `func(*inputs)` with central finite differences.

    Args:
        func: The function to check. It may also capture the inputs, such as a module's parameters.
        inputs: A tensor or a sequence of arguments. Those that require a gradient are checked, and
            should be float64.
        eps: The finite-difference step.
        atol: The absolute tolerance.
        rtol: The relative tolerance.
        raise_exception: Whether a mismatch raises, instead of returning False.
        fast_mode: Ignored; accepted for PyTorch compatibility.

    Returns:
        Whether all Jacobians match.

    Raises:
        GradcheckError: If a Jacobian does not match and `raise_exception` is True.
        ValueError: If no input requires a gradient.
    """
    inputs = _as_tuple(inputs)
    differentiable_inputs = {
        i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad
    }
    if not differentiable_inputs:
        raise ValueError("gradcheck requires at least one input with requires_grad=True")
    if any(x.dtype is not dtypes.float64 for x in differentiable_inputs.values()):
        warnings.warn("gradcheck is likely to fail unless its inputs are float64", stacklevel=3)

    def compute_outputs() -> list[Tensor]:
        return _get_float_tensors(func(*inputs))

    for input_index, x in differentiable_inputs.items():
        pairs = zip(
            _compute_numerical_jacobians(compute_outputs, x, eps), compute_outputs(), strict=True
        )
        for output_index, (numerical, output) in enumerate(pairs):
            analytical = _compute_analytical_jacobian(output, x)
            if np.allclose(analytical, numerical, rtol, atol):
                continue
            if not raise_exception:
                return False
            raise GradcheckError(
                f"Jacobian mismatch for output {output_index} with respect to input {input_index}\n"
                f"numerical:\n{numerical}\nanalytical:\n{analytical}"
            )
    return True


def gradgradcheck(
    func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any
) -> bool:
    """Run `gradcheck` on the gradient of `func`, to check its second derivatives.

    Args:
        func: The function to check.
        inputs: As in `gradcheck`.
        grad_outputs: The gradient of each float output, or None for random values.
        **options: Keyword arguments of `gradcheck`.

    Returns:
        Whether all Jacobians match.

    Raises:
        GradcheckError: If a Jacobian does not match, unless `raise_exception=False`.
    """
    inputs = _as_tuple(inputs)
    if grad_outputs is None:
        generator = Generator().manual_seed(0)
        grad_outputs = [
            (rand_like(x, generator=generator) * 2 - 1).requires_grad_()
            for x in _get_float_tensors(func(*inputs))
        ]

    def compute_gradients(*args: Any) -> tuple[Tensor, ...]:
        func_args, seeds = args[: len(inputs)], args[len(inputs) :]
        pairs = [
            p
            for p in zip(_get_float_tensors(func(*func_args)), seeds, strict=True)
            if p[0].requires_grad
        ]
        differentiable_inputs = [x for x in func_args if isinstance(x, Tensor) and x.requires_grad]
        outputs, seeds = [x for x, _ in pairs], tuple(seed for _, seed in pairs)
        return grad(
            outputs, differentiable_inputs, seeds, create_graph=True, materialize_grads=True
        )

    return gradcheck(compute_gradients, (*inputs, *_as_tuple(grad_outputs)), **options)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _get_float_tensors(output: Any) -> list[Tensor]:
    return [
        x for x in pytree.tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()
    ]


def _to_flat_array(x: Tensor) -> NDArray[np.float64]:
    return np.array(x.numpy(force=True), np.float64).ravel()


def _compute_analytical_jacobian(output: Tensor, x: Tensor) -> NDArray[np.float64]:
    """Return the Jacobian from autograd, with one row for each element of `output`."""
    rows = np.zeros((output.numel(), x.numel()))
    if output.requires_grad:
        for row, basis_vector in zip(rows, np.eye(output.numel()), strict=True):
            seed = tensor(basis_vector.reshape(output.shape), output.dtype, output.backend)
            row[:] = _to_flat_array(
                grad(output, x, seed, retain_graph=True, materialize_grads=True)[0]
            )
    return rows


def _compute_numerical_jacobians(
    compute_outputs: Callable[[], list[Tensor]], x: Tensor, eps: float
) -> Sequence[NDArray[np.float64]]:
    """Return the Jacobian of each output with respect to `x`, by central differences."""
    jacobians = [np.zeros((output.numel(), x.numel())) for output in compute_outputs()]
    initial_values, original = _to_flat_array(x), x.data
    try:
        for column, basis_vector in enumerate(np.eye(x.numel())):
            for step in (eps, -eps):
                # Rebind `.data`, since an in-place write would invalidate graphs that saved `x`.
                x.data = tensor(
                    (initial_values + step * basis_vector).reshape(x.shape), x.dtype, x.backend
                )
                for jacobian, output in zip(jacobians, compute_outputs(), strict=True):
                    jacobian[:, column] += _to_flat_array(output) / (2 * step)
    finally:
        x.data = original
    return jacobians
