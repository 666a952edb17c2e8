"""Loop fission: splits loops that run faster on a GPU as separate loops."""

from __future__ import annotations

import math

from anygrad.backend import Shape
from anygrad.compiler.ir.expr import (
    Expr,
    make_rewriter,
)
from anygrad.compiler.ir.schedule import Loop, Store
from anygrad.compiler.scheduling.builder import allocate_temporary
from anygrad_cupy.codegen.loop_features import match_matmul_operands

_MIN_TILED_MAC_COUNT = 2**17


def split_loop(loop: Loop) -> list[Loop]:
    """Return a sequence of loops that is equivalent to `loop`."""
    if len(loop.reductions) < 2:
        return [loop]
    return _hoist_input_reductions(loop) if loop.size == 1 else _hoist_matmuls(loop)


def _hoist_matmuls(loop: Loop) -> list[Loop]:
    """Move each matmul into a separate loop, because a tiled loop supports only one reduction."""
    matmuls = [x for x in loop.reductions if _should_tile_reduction(x, loop.shape)]
    temporaries = {x: allocate_temporary(loop.shape, x.dtype).make_load() for x in matmuls}
    hoisted_loops = [
        Loop(loop.shape, [Store(destination, x)]) for x, destination in temporaries.items()
    ]
    return [*hoisted_loops, loop.rewrite_exprs(make_rewriter(lambda x: temporaries.get(x, x)))]


def _should_tile_reduction(reduction: Expr, shape: Shape) -> bool:
    operands = match_matmul_operands(reduction)
    is_large = math.prod(shape) * math.prod(reduction.data.shape) >= _MIN_TILED_MAC_COUNT
    return is_large and bool(operands) and all(operand.free_axes for operand in operands)


def _hoist_input_reductions(loop: Loop) -> list[Loop]:
    """Move reductions that read only graph inputs, such as the label count, before the loss.

    The backward pass then depends on no full reduction, and can fuse row-locally with the forward
    pass.
    """
    hoisted_stores = [
        store
        for store in loop.stores
        if store.destination.data.role == "temporary"
        and store.destination.data not in loop.reads
        and all(buffer.role == "input" for buffer in Loop(loop.shape, [store]).reads)
    ]
    hoisted_destinations = {store.destination for store in hoisted_stores}
    remaining_stores = [
        store for store in loop.stores if store.destination not in hoisted_destinations
    ]
    return (
        [Loop(loop.shape, hoisted_stores), Loop(loop.shape, remaining_stores, loop.checks)]
        if hoisted_stores and remaining_stores
        else [loop]
    )
