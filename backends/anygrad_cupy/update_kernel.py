"""An optimizer's eager update as one elementwise kernel, which is launched for each parameter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import cupy

from anygrad.backend import Array
from anygrad.compiler.elementwise import ElementwiseProgram
from anygrad.compiler.ir.expr import toposort_exprs
from anygrad.compiler.scheduling.decompositions import COMMON_DECOMPOSITIONS, make_decomposer
from anygrad_cupy.codegen.scalar_ops import format_scalar_op
from anygrad_cupy.codegen.subkernel import C_TYPES, format_literal

_MAX_CACHED_KERNELS = 256


@lru_cache(_MAX_CACHED_KERNELS)
def get_elementwise_kernel(program: ElementwiseProgram) -> cupy.ElementwiseKernel:
    """Return a kernel of `(grad, *scalars, *targets)`, which overwrites `targets`."""
    *targets, grad = program.arrays
    inputs = [grad, *program.scalars]
    names = {expr: f"v{index}" for index, expr in enumerate([*inputs, *targets])}
    results = list(map(make_decomposer(COMMON_DECOMPOSITIONS), program.results))
    lines = []
    for expr in toposort_exprs(results, names):
        value = (
            format_literal(expr.data, expr.dtype)
            if expr.op == "constant"
            else format_scalar_op(expr, [names[arg] for arg in expr.args])
        )
        names[expr] = f"v{len(names)}"
        lines.append(f"const {C_TYPES[expr.dtype.name]} {names[expr]} = {value};")
    lines += [f"const auto new{i} = {names[result]};" for i, result in enumerate(results)]
    lines += [f"{names[target]} = new{i};" for i, target in enumerate(targets)]
    input_list, output_list = (
        ", ".join(f"{expr.dtype.name} {names[expr]}" for expr in exprs)
        for exprs in (inputs, targets)
    )
    # Without contraction, each operation rounds as it does in the unfused update.
    return cupy.ElementwiseKernel(
        input_list, output_list, "\n".join(lines), "anygrad_update", options=("--fmad=false",)
    )


class CupyUpdateKernel:
    def __init__(self, program: ElementwiseProgram, targets: Sequence[Sequence[Array]]) -> None:
        self._kernel, self._targets = get_elementwise_kernel(program), targets
        self._scalars: list[cupy.float64] = []

    def set_scalars(self, scalars: Sequence[float]) -> None:
        self._scalars = list(map(cupy.float64, scalars))

    def run(self, grads: list[Array]) -> None:
        for grad, arrays in zip(grads, self._targets, strict=True):
            with arrays[0].device:
                self._kernel(grad, *self._scalars, *arrays)
