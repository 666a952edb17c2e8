"""Differentiation transforms. All use reverse mode: `jvp` is the `vjp` of a `vjp`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from anygrad.core import pytree
from anygrad.core.context import context
from anygrad.core.engine import traverse_nodes
from anygrad.core.errors import ShapeError
from anygrad.core.grad_mode import enable_grad, set_grad_enabled
from anygrad.core.op import GradTarget
from anygrad.core.tensor import Tensor
from anygrad.func.vmap_transform import Randomness, vmap
from anygrad.ops.autograd import compute_vjp, make_seed_grad
from anygrad.ops.convert import clone
from anygrad.ops.creation import eye, ones_like, zeros_like

Function: TypeAlias = Callable[..., Any]
ArgNums: TypeAlias = int | tuple[int, ...]


class _Tape:
    """One call of `func`, recorded on inputs that are isolated from other transforms."""

    def __init__(self, func: Function, primals: Any, has_aux: bool) -> None:
        self._primals = primals
        self._inputs = [
            _isolate_input(x) for x in _get_float_leaves(primals, "the inputs to differentiate")
        ]
        self._leaves = [x for x in self._inputs if x.is_leaf]
        with self._enable_leaf_grads(), enable_grad():
            self._targets: list[Any] = [x._get_grad_target() for x in self._inputs]
            output = func(*pytree.tree_unflatten(primals, self._inputs))
            if has_aux and not (isinstance(output, tuple) and len(output) == 2):
                raise TypeError(
                    "has_aux=True requires func to return a tuple (output, aux), got "
                    f"{Tensor._format_spec(output)}"
                )
            output, aux = output if has_aux else (output, None)
            self._results = _get_float_leaves(output, "the output to differentiate")
            self._roots = [x._get_grad_target() for x in self._results]
        self._has_outer_grad = _requires_outer_grad(self._roots)
        self.output, self.aux = pytree.tree_map(_detach_if_unneeded, (output, aux))

    @contextmanager
    def _enable_leaf_grads(self) -> Iterator[None]:
        """Make this tape's leaves require a gradient, within this block only.

        Outside it, any leaf that requires a gradient belongs to an outer differentiation.
        """
        for leaf in self._leaves:
            leaf._requires_grad = True
        try:
            yield
        finally:
            for leaf in self._leaves:
                leaf._requires_grad = False

    def apply_pullback(
        self, cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        cotangent_leaves = pytree.broadcast_prefix(self.output, cotangents, "cotangents")
        seeds = [
            (root, make_seed_grad(result, cotangent))
            for root, result, cotangent in zip(
                self._roots, self._results, cotangent_leaves, strict=True
            )
            if root is not None
        ]
        if create_graph is None:
            needs_graph = self._has_outer_grad or any(seed.requires_grad for _, seed in seeds)
            create_graph = context.grad_enabled and needs_graph
        with self._enable_leaf_grads(), set_grad_enabled(create_graph):
            input_grads = compute_vjp(seeds, self._targets)
        grads = [
            zeros_like(x) if grad is None else _detach_if_unneeded(grad)
            for x, grad in zip(self._inputs, input_grads, strict=True)
        ]
        return pytree.tree_unflatten(self._primals, grads)


def _get_float_leaves(tree: Any, name: str) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    for x in leaves or [tree]:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise TypeError(f"{name} must contain float tensors, got {Tensor._format_spec(x)}")
    return leaves


def _isolate_input(x: Tensor) -> Tensor:
    return clone(x) if context.grad_enabled and x.requires_grad else x.detach()


def _requires_outer_grad(roots: Sequence[GradTarget | None]) -> bool:
    """Return whether a tensor that still requires a gradient is reachable from `roots`."""
    targets = [root for root in roots if root is not None]
    reachable = itertools.chain(
        targets, (edge.grad_target for node in traverse_nodes(targets) for edge in node.next_edges)
    )
    return any(
        target._requires_grad if isinstance(target, Tensor) else not target.next_edges
        for target in reachable
    )


def _detach_if_unneeded(value: Any) -> Any:
    """Return `value` detached, unless an outer differentiation needs its history."""
    if not isinstance(value, Tensor) or (
        context.grad_enabled and _requires_outer_grad([value._get_grad_target()])
    ):
        return value
    return value.detach()


def _bind_other_args(
    func: Function, argnums: ArgNums, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Function, Any]:
    """Return `func` as a function of only the arguments `argnums`, and those arguments."""
    requested = argnums if isinstance(argnums, tuple) else (argnums,)
    indices = [n % len(args) for n in requested if -len(args) <= n < len(args)]
    if not requested or len(set(indices)) != len(requested):
        raise ValueError(
            f"argnums must be distinct indices into {len(args)} positional arguments, got {argnums}"
        )

    def call_with_primals(primals: Any) -> Any:
        replacements = dict(
            zip(indices, primals if isinstance(argnums, tuple) else [primals], strict=True)
        )
        return func(*(replacements.get(i, arg) for i, arg in enumerate(args)), **kwargs)

    primals = tuple(args[index] for index in indices)
    return call_with_primals, primals if isinstance(argnums, tuple) else primals[0]


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Evaluate `func(*primals)`, and return a function for its vector-Jacobian products.

    Args:
        func: A function from pytrees of float tensors to a pytree of float tensors.
        *primals: The arguments to differentiate at.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is not differentiated.

    Returns:
        `(output, pullback)`, followed by `aux` if `has_aux`. `pullback` maps cotangents of `output`
        to a tuple of cotangents of `primals`.

    Raises:
        TypeError: If a primal or an output is not a float tensor.
    """
    tape = _Tape(func, primals, has_aux)
    if has_aux:
        return tape.output, tape.apply_pullback, tape.aux
    return tape.output, tape.apply_pullback


def jvp(
    func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """Evaluate `func(*primals)` and its Jacobian-vector product with `tangents`.

    Args:
        func: A function from pytrees of float tensors to a pytree of float tensors.
        primals: A tuple of the arguments to differentiate at.
        tangents: The direction, with the structure of `primals`.
        strict: Whether an output that is independent of `primals` raises, instead of having a zero
            tangent.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is not differentiated.

    Returns:
        `(output, output_tangents)`, followed by `aux` if `has_aux`.

    Raises:
        TypeError: If `primals` is not a tuple, or a primal or an output is not a float tensor.
        ValueError: If `tangents` and `primals` differ in structure.
        RuntimeError: If `strict` is True and an output is independent of `primals`.
    """
    if not isinstance(primals, tuple):
        raise TypeError(
            f"jvp requires primals to be a tuple, got {type(primals).__name__}; pass (x,)"
        )
    pytree.broadcast_prefix(primals, tangents, "tangents")
    tape = _Tape(func, primals, has_aux)
    if strict and any(root is None for root in tape._roots):
        raise RuntimeError(
            "strict=True, but an output does not depend on primals; pass strict=False to get a "
            "zero tangent"
        )
    # The pullback is linear, so any non-zero cotangent works. Zero would mask an infinite
    # derivative.
    transposed = _Tape(tape.apply_pullback, (pytree.tree_map(ones_like, tape.output),), False)
    output_tangents = transposed.apply_pullback(tangents)[0]
    return (tape.output, output_tangents, tape.aux) if has_aux else (tape.output, output_tangents)


def grad_and_value(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """Return a function that computes both the gradient and the value of `func`.

    Args:
        func: A function that returns a 0-d float tensor.
        argnums: The index, or a tuple of indices, of the arguments to differentiate.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is not differentiated.

    Returns:
        A function that returns `(gradient, output)`, or `(gradient, (output, aux))` if `has_aux`.
    """

    @functools.wraps(func, updated=())
    def compute_grad_and_value(*args: Any, **kwargs: Any) -> Any:
        bound_func, primals = _bind_other_args(func, argnums, args, kwargs)
        tape = _Tape(bound_func, (primals,), has_aux)
        if not isinstance(tape.output, Tensor) or tape.output.ndim:
            raise ShapeError(
                "grad requires func to return a 0-d tensor, got "
                f"{Tensor._format_spec(tape.output)}; use .sum(), has_aux=True or jacrev"
            )
        return tape.apply_pullback(None)[0], (tape.output, tape.aux) if has_aux else tape.output

    return compute_grad_and_value


def grad(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """Return a function that computes the gradient of `func`.

    Args:
        func: A function that returns a 0-d float tensor.
        argnums: The index, or a tuple of indices, of the arguments to differentiate.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is not differentiated.

    Returns:
        A function that returns the gradient, or `(gradient, aux)` if `has_aux`.
    """

    @functools.wraps(func, updated=())
    def compute_grad(*args: Any, **kwargs: Any) -> Any:
        gradient, value = grad_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return compute_grad


def _make_standard_basis(tree: Any) -> Any:
    """Return a batch of one-hot trees shaped like `tree`, one for each of its elements."""
    tensors = _get_float_leaves(tree, "the Jacobian's arguments")
    sizes = [x.numel() for x in tensors]
    identity = eye(sum(sizes), dtype=tensors[0].dtype, device=tensors[0].backend)
    blocks = zip(identity.split(sizes, 1), tensors, strict=True)
    return pytree.tree_unflatten(tree, [p.reshape(sum(sizes), *x.shape).to(x) for p, x in blocks])


def _split_jacobian(stacked: Tensor, dim: int, tree: Any) -> list[Tensor]:
    """Split the standard-basis dimension `dim` of `stacked` into the leaf shapes of `tree`."""
    tensors = pytree.tree_leaves(tree)
    leading_shape = stacked.shape[:dim]
    trailing_shape = stacked.shape[dim + 1 :]
    blocks = zip(stacked.split([x.numel() for x in tensors], dim), tensors, strict=True)
    return [block.reshape((*leading_shape, *x.shape, *trailing_shape)) for block, x in blocks]


def jacrev(
    func: Function, argnums: ArgNums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """Return a function that computes the Jacobian of `func` in reverse mode, row by row.

    Args:
        func: A function that returns a pytree of float tensors.
        argnums: The index, or a tuple of indices, of the arguments to differentiate.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is not differentiated.
        chunk_size: The number of rows to compute at a time, or None for all.

    Returns:
        A function that returns the Jacobian, or `(jacobian, aux)` if `has_aux`. Each block has the
        shape `(*output.shape, *input.shape)`.
    """

    @functools.wraps(func, updated=())
    def compute_jacobian(*args: Any, **kwargs: Any) -> Any:
        bound_func, primals = _bind_other_args(func, argnums, args, kwargs)
        tape = _Tape(bound_func, (primals,), has_aux)
        rows = vmap(tape.apply_pullback, randomness="same", chunk_size=chunk_size)(
            _make_standard_basis(tape.output)
        )
        by_input = [
            _split_jacobian(stacked, 0, tape.output) for stacked in pytree.tree_leaves(rows)
        ]
        by_output = [
            pytree.tree_unflatten(primals, blocks) for blocks in zip(*by_input, strict=True)
        ]
        result = pytree.tree_unflatten(tape.output, by_output)
        return (result, tape.aux) if has_aux else result

    return compute_jacobian


def jacfwd(
    func: Function, argnums: ArgNums = 0, has_aux: bool = False, *, randomness: Randomness = "error"
) -> Function:
    """Return a function that computes the Jacobian of `func` with `jvp`, column by column.

    This is faster than `jacrev` if the input has fewer elements than the output.

    Args:
        func: A function that returns a pytree of float tensors.
        argnums: The index, or a tuple of indices, of the arguments to differentiate.
        has_aux: Whether `func` returns `(output, aux)`, where `aux` is not differentiated.
        randomness: As in `vmap`.

    Returns:
        A function with the same results as that of `jacrev`.
    """

    @functools.wraps(func, updated=())
    def compute_jacobian(*args: Any, **kwargs: Any) -> Any:
        bound_func, primals = _bind_other_args(func, argnums, args, kwargs)

        def compute_column(tangent: Any) -> Any:
            return jvp(bound_func, (primals,), (tangent,), has_aux=has_aux)[1:]

        columns, *aux = vmap(compute_column, 0, -1, randomness)(_make_standard_basis(primals))
        result = pytree.tree_map(
            lambda stacked: pytree.tree_unflatten(
                primals, _split_jacobian(stacked, stacked.ndim - 1, primals)
            ),
            columns,
        )
        return (result, pytree.tree_map(lambda x: x[..., 0], aux[0])) if has_aux else result

    return compute_jacobian


def hessian(func: Function, argnums: ArgNums = 0) -> Function:
    """Return a function that computes the Hessian of `func`, as `jacfwd(jacrev(func))`.

    Args:
        func: A function that returns a pytree of float tensors.
        argnums: The index, or a tuple of indices, of the arguments to differentiate.
    """
    return jacfwd(jacrev(func, argnums), argnums)
