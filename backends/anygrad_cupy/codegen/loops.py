"""Emits CUDA C++ for a fused loop, using thread groups or matmul tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from anygrad.backend import Bounds, Shape
from anygrad.compiler.executable import UnsupportedGraphError
from anygrad.compiler.ir.expr import (
    AffineIndex,
    Expr,
    cast_expr,
    find_reduction_invariants,
    make_rewriter,
    toposort_exprs,
)
from anygrad.compiler.ir.schedule import Loop, Store, mutates_inputs
from anygrad.compiler.scheduling.decompositions import (
    COMMON_DECOMPOSITIONS,
    apply_reduce_op,
    get_accumulator_dtype,
    make_decomposer,
)
from anygrad_cupy.codegen import scalar_ops
from anygrad_cupy.codegen.cost_model import THREADS_PER_BLOCK
from anygrad_cupy.codegen.loop_features import LoopFeatures, compute_loop_features
from anygrad_cupy.codegen.matmul_tiles import TileConfig, TileDim, iter_tile_configs
from anygrad_cupy.codegen.reduction_config import (
    MAX_ELEMENTS_PER_THREAD,
    ReductionConfig,
    select_reduction_config,
)
from anygrad_cupy.codegen.subkernel import C_TYPES, STATUS, SubKernel, format_literal
from anygrad_cupy.codegen.vectorization import group_accesses, try_vectorize_loop
from anygrad_cupy.experimental import is_experimental_enabled

_ATOMIC_DTYPES = {"add": ("float32", "float64", "int32", "int64"), "maximum": ("int32", "int64")}


@lru_cache(maxsize=4096)
def select_loop_config(
    features: LoopFeatures, block_shape: Shape | None = None
) -> ReductionConfig | TileConfig:
    """Return the cheapest configuration for the whole GPU, or for `block_shape` in one block."""
    iteration_shape, uses_whole_gpu = (
        (features.shape, True) if block_shape is None else (block_shape, False)
    )
    configs: list[ReductionConfig | TileConfig] = [
        select_reduction_config(features, iteration_shape, not uses_whole_gpu),
        *iter_tile_configs(features, iteration_shape),
    ]
    return min(
        configs, key=lambda x: (x.cost if uses_whole_gpu else x.cost.to_single_block()).total_cycles
    )


class LoopEmitter:
    """Emits `loop` into `subkernel`.

    With a `block_shape`, the iteration space is partitioned into pieces of that shape, and the
    subkernel computes the piece whose index is the C++ variable `partition`.
    """

    def __init__(
        self,
        subkernel: SubKernel,
        loop: Loop,
        get_check_id: Callable[[Bounds], int],
        block_shape: Shape | None = None,
    ) -> None:
        self._subkernel, self._get_check_id = subkernel, get_check_id
        self._decompose = make_decomposer(COMMON_DECOMPOSITIONS)
        self._block_shape = loop.shape if block_shape is None else block_shape
        features = compute_loop_features(loop)
        self._config = select_loop_config(features, block_shape)
        vectorized = None
        if isinstance(self._config, ReductionConfig) and is_experimental_enabled():
            vectorized = try_vectorize_loop(
                loop, features, self._block_shape, subkernel.runtime_args
            )
        if vectorized is not None:
            loop, features, self._block_shape = vectorized
            self._config = select_loop_config(
                features, None if block_shape is None else self._block_shape
            )
            subkernel.description += f", in vectors of {features.vector_width}"
        self._loop = loop.rewrite_exprs(self._decompose)
        self._store_groups: list[list[Expr]] = []
        if vectorized is not None:
            self._group_accesses()
        self._variable_count = 0

    def _group_accesses(self) -> None:
        """Replace each load that is part of a vector by a `lane` of a `vector_load`."""
        loop, runtime_args = self._loop, self._subkernel.runtime_args
        lanes: dict[Expr, Expr] = {}
        for group in group_accesses(
            (x for x in loop.subexpressions if x.op == "load"), runtime_args
        ):
            first = group[0]
            vector = Expr("vector_load", first.dtype, first.args, (first.data, len(group)))
            lanes |= {x: Expr("lane", x.dtype, (vector,), i) for i, x in enumerate(group)}
        rewrite = make_rewriter(lambda x: lanes.get(x, x))
        stores = [
            Store(Expr("load", x.dtype, tuple(map(rewrite, x.args)), x.data), rewrite(value))
            for x, value, _ in loop.stores
        ]
        self._loop = Loop(loop.shape, stores)
        self._store_groups = group_accesses((store.destination for store in stores), runtime_args)

    def emit_kernel(self) -> None:
        subkernel, config = self._subkernel, self._config
        subkernel.cost = config.cost
        if mutates_inputs(self._loop):
            self._emit_line(
                f"const bool can_mutate = can_mutate_inputs({subkernel.add_argument(STATUS)});"
            )
        grid = [
            loop_size // size
            for loop_size, size in zip(self._loop.shape, self._block_shape, strict=True)
        ]
        for axis, partition_index in enumerate(_unravel_index("partition", grid)):
            origin = f"{partition_index} * {self._block_shape[axis]}" if grid[axis] > 1 else 0
            self._emit_line(f"const int origin{axis} = {origin};")
        if isinstance(config, TileConfig):
            self._emit_tile(config)
        else:
            self._emit_thread_groups(config)

    def _emit_thread_groups(self, config: ReductionConfig) -> None:
        group_size = config.group_size
        lane_stride = config.lane_stride
        elements_per_thread = config.elements_per_thread
        element_count = math.prod(self._block_shape)
        groups_per_block = THREADS_PER_BLOCK // group_size
        group_index = (
            f"threadIdx.x / {group_size}" if lane_stride == 1 else f"threadIdx.x % {lane_stride}"
        )
        self._emit_line(f"const unsigned group_lane = threadIdx.x / {lane_stride} % {group_size};")
        elements_per_block = groups_per_block * elements_per_thread
        self._emit_line(
            f"const unsigned base_index = block * {elements_per_block} + {group_index};"
        )
        # Excess groups must reach the barriers, so they recompute an element, preferably their own.
        flat_index = f"(base_index + item * {groups_per_block})"
        is_in_bounds = f"{flat_index} < {element_count}"
        if element_count % elements_per_block:
            flat_index = f"({is_in_bounds} ? {flat_index} : min(base_index, {element_count - 1}u))"
        self._emit_loop_body(
            elements_per_thread,
            self._format_loop_indices(flat_index, range(len(self._block_shape))),
            f"group_lane == 0 && {is_in_bounds}",
            {},
        )

    def _emit_tile(self, config: TileConfig) -> None:
        (reduction,), (rows, columns, k_block, _) = self._loop.reductions, config
        batch_axes = [
            axis for axis in range(len(self._block_shape)) if axis not in rows.axes + columns.axes
        ]
        self._subkernel.tile_bytes = config.shared_bytes
        height, width = rows.tile_size, columns.tile_size
        self._subkernel.description += f", in tiles of {height} by {width}"
        self._emit_line(
            self._format_loop_indices(
                f"block / {rows.tile_count * columns.tile_count}u", batch_axes
            )
        )
        self._emit_line(
            "const unsigned row_start = "
            f"block / {columns.tile_count} % {rows.tile_count} * {height};"
        )
        self._emit_line(f"const unsigned column_start = block % {columns.tile_count} * {width};")

        def format_dim_indices(dim: TileDim, index: str) -> str:
            clamped_index = (
                f"min({index}, {dim.length - 1}u)" if dim.has_remainder else f"({index})"
            )
            return self._format_loop_indices(clamped_index, dim.axes)

        for name, dim, start in (
            ("load_row", rows, "row_start"),
            ("load_column", columns, "column_start"),
        ):
            self._emit_line(f"const auto {name} = [&](unsigned outer_index, unsigned k) {{")
            self._emit_line(format_dim_indices(dim, f"{start} + outer_index"))
            self._emit_line(_format_reduction_indices(reduction.data.shape))
            self._emit_line(
                f"return {self._emit_value(reduction.args[0].args[dim.operand_index], {})};\n}};"
            )
        template_args = (
            math.prod(reduction.data.shape),
            int(rows.is_k_major),
            int(columns.is_k_major),
        )
        self._emit_line(f"const Tile<{height}, {width}, {k_block}> tile{{(float*)shared_memory}};")
        self._emit_line(
            f"tile.multiply<{', '.join(map(str, template_args))}>(load_row, load_column);"
        )

        elements_per_thread = max(
            1, min(height * width // THREADS_PER_BLOCK, MAX_ELEMENTS_PER_THREAD)
        )
        self._emit_line("#pragma unroll 1\nfor (unsigned base_index = threadIdx.x;")
        stride = elements_per_thread * THREADS_PER_BLOCK
        self._emit_line(f"base_index < {height * width}; base_index += {stride}) {{")
        flat_index = f"(base_index + item * {THREADS_PER_BLOCK})"
        row = f"row_start + {flat_index} / {width}"
        column = f"column_start + {flat_index} % {width}"
        is_in_bounds = f"{row} < {rows.length} && {column} < {columns.length}"
        lines = [format_dim_indices(rows, row), format_dim_indices(columns, column)]
        is_in_place = not set(self._loop.writes).isdisjoint(self._loop.reads)
        # Recomputing an edge element of an in-place update would race.
        if is_in_place and (rows.has_remainder or columns.has_remainder):
            lines.append(f"if (!({is_in_bounds})) continue;")
        self._emit_loop_body(
            elements_per_thread,
            "\n".join(lines),
            is_in_bounds,
            {reduction: f"tile.total({flat_index})"},
        )
        self._emit_line("}")

    def _emit_loop_body(
        self,
        elements_per_thread: int,
        indices: str,
        store_condition: str,
        variables: dict[Expr, str],
    ) -> None:
        """Emit `elements_per_thread` iterations per thread. `indices` may use the C++ `item`.

        All loads precede all stores, because the CUDA compiler must assume that they alias.
        """
        loop, subkernel = self._loop, self._subkernel
        for i, store in enumerate(loop.stores):
            self._emit_line(
                f"{C_TYPES[store.value.dtype.name]} value{i}[{elements_per_thread}]; "
                f"int offset{i}[{elements_per_thread}];"
            )
        loop_header = (
            f"#pragma unroll\nfor (unsigned item = 0; item < {elements_per_thread}; ++item) {{"
        )
        self._emit_line(f"{loop_header}\n{indices}")
        for i, store in enumerate(loop.stores):
            self._emit_line(f"value{i}[item] = {self._emit_value(store.value, variables)};")
            self._emit_line(f"offset{i}[item] = {self._emit_offset(store.destination, variables)};")
        for value, bounds in loop.checks:
            checked_value = self._emit_value(value, variables)
            self._emit_line(
                f"if ({checked_value} < {bounds.low}ll || {checked_value} >= {bounds.high}ll)"
            )
            check_id = subkernel.add_argument(self._get_check_id(bounds))
            status = subkernel.add_argument(STATUS)
            error_args = f"{status}, runtime_args[0], {check_id}, {checked_value}"
            self._emit_line(f"if ({store_condition}) set_error_flag({error_args});")
        self._emit_line(f"}}\n{loop_header} if ({store_condition}) {{")
        store_indices = {store.destination: i for i, store in enumerate(loop.stores)}
        groups = {lane: group for group in self._store_groups for lane in group}
        for i, (target, _, reduce_op) in enumerate(loop.stores):
            group = groups.get(target)
            if group is not None and group[0] is not target:
                continue
            element = f"{self._get_base_pointer(target)}[offset{i}[item]]"
            condition = "if (can_mutate) " if target.data.role == "input" else ""
            if group is not None:
                lanes = ", ".join(f"value{store_indices[lane]}[item]" for lane in group)
                self._emit_line(
                    f"{condition}store_vector<{len(group)}>(&{element}, {{{{{lanes}}}}});"
                )
            elif reduce_op is None:
                self._emit_line(f"{condition}{element} = value{i}[item];")
            elif target.dtype.name in _ATOMIC_DTYPES[reduce_op]:
                self._emit_line(f"atomic_{reduce_op}(&{element}, value{i}[item]);")
            else:
                raise UnsupportedGraphError(
                    f"a scatter with reduce op {reduce_op!r} on dtype {target.dtype.name}"
                )
        self._emit_line("} }")

    def _emit_line(self, line: str) -> None:
        self._subkernel.lines.append(line)

    def _format_loop_indices(self, flat_index: str, axes: Sequence[int]) -> str:
        """Return C++ that unravels `flat_index` within the block shape into indices on `axes`."""
        indices = _unravel_index(flat_index, [self._block_shape[axis] for axis in axes])
        return "\n".join(
            f"const int i{axis} = origin{axis} + {index if self._block_shape[axis] > 1 else 0};"
            for axis, index in zip(axes, indices, strict=True)
        )

    def _emit_value(self, expr: Expr, variables: dict[Expr, str]) -> str:
        if expr.op == "constant":
            return format_literal(expr.data, expr.dtype)
        if expr not in variables:
            source = self._emit_expression(expr, variables)
            variables[expr] = self._make_variable_name()
            c_type = "auto" if expr.op == "vector_load" else C_TYPES[expr.dtype.name]
            self._emit_line(f"const {c_type} {variables[expr]} = {source};")
        return variables[expr]

    def _make_variable_name(self) -> str:
        self._variable_count += 1
        return f"v{self._variable_count}"

    def _emit_expression(self, expr: Expr, variables: dict[Expr, str]) -> str:
        if expr.op == "scalar":
            return self._subkernel.load_scalar(expr.data, expr.dtype)
        if expr.op == "index":
            return _format_affine_index(expr.data)
        if expr.op == "load":
            return f"{self._get_base_pointer(expr)}[{self._emit_offset(expr, variables)}]"
        if expr.op == "vector_load":
            buffer, width = expr.data
            base = self._subkernel.get_pointer(buffer, expr.args[0].data.offset)
            return f"load_vector<{width}>({base} + ({self._emit_offset(expr, variables)}))"
        if expr.op == "lane":
            return f"{self._emit_value(expr.args[0], variables)}.at[{expr.data}]"
        if expr.op == "reduce":
            return self._emit_reduction(expr, variables)
        return scalar_ops.format_scalar_op(
            expr, [self._emit_value(arg, variables) for arg in expr.args]
        )

    def _get_base_pointer(self, load: Expr) -> str:
        return self._subkernel.get_pointer(load.data, load.args[0].data.offset)

    def _emit_offset(self, load: Expr, variables: dict[Expr, str]) -> str:
        dynamic_offsets = (f"(int){self._emit_value(arg, variables)}" for arg in load.args[1:])
        return " + ".join(
            [_format_affine_index(load.args[0].data._replace(offset=0)), *dynamic_offsets]
        )

    def _emit_reduction(self, expr: Expr, variables: dict[Expr, str]) -> str:
        """Emit one loop that computes `expr` and the reductions that can share its loads."""
        config = self._config
        assert isinstance(config, ReductionConfig)
        for invariant in find_reduction_invariants(expr):
            self._emit_value(invariant, variables)
        if expr in variables:  # It was fused with a reduction among its invariants.
            return variables[expr]
        reductions = [expr, *self._find_fusible_reductions(expr, variables)]
        for sibling in reductions[1:]:
            for invariant in find_reduction_invariants(sibling):
                self._emit_value(invariant, variables)
        element_count, names, updates = math.prod(expr.data.shape), {}, {}
        accumulators = {
            x: Expr(
                "accumulator", get_accumulator_dtype(x, element_count // config.group_size), (), i
            )
            for i, x in enumerate(reductions)
        }
        for x, accumulator in accumulators.items():
            names[accumulator] = self._make_variable_name()
            element = cast_expr(x.args[0], accumulator.dtype)
            updates[accumulator] = self._decompose(
                apply_reduce_op(x.data.reduce_op, accumulator, element)
            )
            identity = format_literal(x.data.identity, accumulator.dtype)
            self._emit_line(f"{C_TYPES[accumulator.dtype.name]} {names[accumulator]} = {identity};")

        def emit_reduction_loop(
            header: str, emit_prologue: Callable[[dict[Expr, str]], None]
        ) -> None:
            self._emit_line(f"#pragma unroll {config.unroll_factor}")
            self._emit_line(f"for ({header}) {{")
            body_variables = variables | names
            emit_prologue(body_variables)
            for accumulator, update in updates.items():
                self._emit_line(
                    f"{names[accumulator]} = {self._emit_value(update, body_variables)};"
                )
            self._emit_line("}")

        if expr.data.nonzeros is None:
            emit_prologue = partial(self._emit_reduction_prologue, reductions, config.group_size)
            emit_reduction_loop(
                _format_reduction_loop_header(element_count, config.group_size), emit_prologue
            )
        else:
            self._emit_sparse_reduction(expr, variables, config.group_size, emit_reduction_loop)
        for x, accumulator in accumulators.items():
            if config.group_size > 1:
                self._emit_group_reduce(names[accumulator], accumulator, x.data.reduce_op, config)
            variables[x] = f"({C_TYPES[x.dtype.name]}){names[accumulator]}"
        return variables[expr]

    def _find_fusible_reductions(self, reduction: Expr, variables: dict[Expr, str]) -> list[Expr]:
        """Return the other dense reductions of the same shape that depend on no pending one."""
        if reduction.data.nonzeros:
            return []
        return [
            x
            for x in self._loop.reductions
            if x is not reduction and x not in variables and not x.data.nonzeros
            if x.data.shape == reduction.data.shape
            if all(expr.op != "reduce" for expr in toposort_exprs(x.args, variables))
        ]

    def _emit_group_reduce(
        self, name: str, accumulator: Expr, reduce_op: str, config: ReductionConfig
    ) -> None:
        c_type, other = C_TYPES[accumulator.dtype.name], Expr("operand", accumulator.dtype)
        function = f"group_reduce<{config.group_size}, {config.lane_stride}>"
        self._emit_line(f"{name} = {function}({name}, shared_memory, []({c_type} a, {c_type} b) {{")
        update = self._decompose(apply_reduce_op(reduce_op, accumulator, other))
        self._emit_line(f"return {self._emit_value(update, {accumulator: 'a', other: 'b'})};\n}});")

    def _emit_reduction_prologue(
        self, reductions: list[Expr], group_size: int, body_variables: dict[Expr, str]
    ) -> None:
        """Emit the reduction indices. 1-D loads use constant offsets, which take no instruction."""
        self._emit_line(_format_reduction_indices(reductions[0].data.shape))
        for x in toposort_exprs(
            [arg for reduction in reductions for arg in reduction.args], closed=("reduce",)
        ):
            if x.op == "load" and len(x.args) == len((affine_index := x.args[0].data).inner) == 1:
                start = _format_affine_index(affine_index._replace(offset=0, inner=()))
                (stride,) = affine_index.inner
                pointer = f"{self._get_base_pointer(x)} + ({start} + (int)group_lane * {stride})"
                body_variables[x] = f"({pointer})[(int)n * {group_size * stride}]"

    def _emit_sparse_reduction(
        self,
        expr: Expr,
        variables: dict[Expr, str],
        group_size: int,
        emit_reduction_loop: Callable[..., None],
    ) -> None:
        """Reduce over a CSR row, or densely if it overflowed or its zeros cannot be skipped."""
        row_ranges, col_indices, values = map(self._subkernel.get_pointer, expr.data.nonzeros)
        _, row, *dense_fallback = expr.args
        nonzero = Expr("nonzero", expr.dtype)
        range_index = f"2 * ({_format_affine_index(row.data)})"

        def emit_sparse_prologue(body_variables: dict[Expr, str]) -> None:
            self._emit_line(f"const int j0 = {col_indices}[k];")
            body_variables[nonzero] = f"{values}[k]"

        def emit_dense_prologue(body_variables: dict[Expr, str]) -> None:
            self._emit_line("const int j0 = k;")
            body_variables[nonzero] = self._emit_value(dense_fallback[1], body_variables)

        self._emit_line(
            f"{{ const int start = {row_ranges}[{range_index}], "
            f"end = {row_ranges}[{range_index} + 1];"
        )
        if dense_fallback:  # A sparse input has no dense fallback.
            self._emit_line(f"if (end < 0 || {self._emit_value(dense_fallback[0], variables)}) {{")
            emit_reduction_loop(
                _format_reduction_loop_header(expr.data.shape[0], group_size), emit_dense_prologue
            )
            self._emit_line("} else")
        self._emit_line("{")
        emit_reduction_loop(
            f"unsigned k = start + group_lane; k < (unsigned)end; k += {group_size}",
            emit_sparse_prologue,
        )
        self._emit_line("} }")


def _format_affine_index(affine: AffineIndex) -> str:
    def format_terms(prefix: str, strides: Sequence[int]) -> list[str]:
        return [f"{prefix}{axis} * {stride}" for axis, stride in enumerate(strides) if stride]

    return " + ".join(
        [str(affine.offset), *format_terms("i", affine.strides), *format_terms("j", affine.inner)]
    )


def _format_reduction_loop_header(element_count: int, group_size: int) -> str:
    """Return a lane's `for` header. A constant trip count unrolls fully, without branches."""
    condition = (
        f"k < {element_count}u"
        if element_count % group_size
        else f"n < {element_count // group_size}u"
    )
    return f"unsigned n = 0, k = group_lane; {condition}; ++n, k += {group_size}"


def _format_reduction_indices(shape: Shape) -> str:
    return "\n".join(f"const int j{i} = {x};" for i, x in enumerate(_unravel_index("k", shape)))


def _unravel_index(flat_index: str, shape: Sequence[int]) -> list[str]:
    return [
        f"{flat_index} / {math.prod(shape[axis + 1 :])}u{f' % {size}u' if axis else ''}"
        for axis, size in enumerate(shape)
    ]
