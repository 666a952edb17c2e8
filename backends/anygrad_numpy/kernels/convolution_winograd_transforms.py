"""The linear maps of Winograd's F(2x2, 3x3) algorithm (Lavin and Gray, 2016).

A 2x2 patch of the output is `A.T @ ((G @ w @ G.T) * (B.T @ x @ B)) @ A` for a 4x4 patch `x`, which
takes 16 multiplications instead of 36. The weight gradient is the transpose of that map. Each
function takes and returns the elements of a square matrix in row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from anygrad.backend import Namespace
from anygrad.compiler.ir.expr import Expr


def _map_both_axes(function: Callable[..., list[Expr]], matrix: Sequence[Expr]) -> list[Expr]:
    size = math.isqrt(len(matrix))
    columns = [function(*matrix[i::size]) for i in range(size)]
    return [x for row in zip(*columns, strict=True) for x in function(*row)]


def transform_source(xp: Namespace, *patch: Expr) -> list[Expr]:
    """Apply `B.T`, with its last row negated."""
    return _map_both_axes(lambda a, b, c, d: [a - c, b + c, c - b, d - b], patch)


def transform_weight(xp: Namespace, *taps: Expr) -> list[Expr]:
    """Apply `G`."""
    return _map_both_axes(lambda a, b, c: [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c], taps)


def transform_products(xp: Namespace, *products: Expr) -> list[Expr]:
    """Apply `A.T`, with its last column negated."""
    return _map_both_axes(lambda a, b, c, d: [a + b + c, b - c + d], products)


def transform_output_grad(xp: Namespace, *patch: Expr) -> list[Expr]:
    """Apply the transpose of `transform_products`."""
    return _map_both_axes(lambda a, b: [a, a + b, a - b, b], patch)


def transform_grad_products(xp: Namespace, *products: Expr) -> list[Expr]:
    """Apply the transpose of `transform_weight`."""
    return _map_both_axes(
        lambda a, b, c, d: [a + (b + c) * 0.5, (b - c) * 0.5, (b + c) * 0.5 + d], products
    )
