"""Combines subkernels: sequentially into a larger subkernel, and horizontally into a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anygrad.compiler.executable import UnsupportedGraphError
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import RandomFill
from anygrad_cupy.codegen.cost_model import (
    THREADS_PER_BLOCK,
    KernelCost,
    ceil_div,
    get_resident_block_count,
    sum_sequential_costs,
)
from anygrad_cupy.codegen.subkernel import (
    C_TYPES,
    RUNTIME_ARGS,
    Address,
    KernelArg,
    RuntimeArgs,
    SubKernel,
    format_literal,
)

_MAX_KERNEL_ARGS = 4000  # Kernel arguments are limited to 32 KB.
_MAX_DISTINCT_SUBKERNELS = 48  # Per kernel. Compile time is superlinear in this count.

_STORE_RUNTIME_ARGS_TEMPLATE = """
const long long* const runtime_args = params.at;
for (int i = threadIdx.x; blockIdx.x == 0 && i < {size}; i += THREADS)
    as_global<long long>(params.at[{size}])[i] = runtime_args[i];
"""
_LOAD_RUNTIME_ARGS_SOURCE = (
    "const long long* const runtime_args = as_global<long long>(params.at[0]);"
)
_SUBKERNEL_DISPATCH_TEMPLATE = """
if (const unsigned block_offset = blockIdx.x - {first_block};
    block_offset < {subkernel_count} * {block_count}) {{
const long long* const static_args = params.at + {first_arg}
    + block_offset / {block_count} * {arg_count};
const unsigned block = block_offset % {block_count};
{code}
return; }}
"""
_SEQUENTIAL_SUBKERNEL_TEMPLATE = """
const long long* const static_args = next;
next += {arg_count};
#pragma unroll 1
for (unsigned block = 0; block < {block_count}; ++block) {{
{code}
__syncthreads(); }}
"""


def fuse_sequentially(
    runtime_args: RuntimeArgs, subkernels: Sequence[SubKernel], block_count: int
) -> SubKernel:
    """Return a subkernel in which each of `block_count` blocks runs all blocks of `subkernels`."""
    fused = SubKernel(
        runtime_args, "\n    then ".join(subkernel.description for subkernel in subkernels)
    )
    fused.nodes = [node for subkernel in subkernels for node in subkernel.nodes]
    fused.tile_bytes = max(subkernel.tile_bytes for subkernel in subkernels)
    fused.cost = sum_sequential_costs(
        [subkernel.cost.to_single_block() for subkernel in subkernels], block_count
    )
    sources = [
        _SEQUENTIAL_SUBKERNEL_TEMPLATE.format(
            arg_count=len(x.args), block_count=x.cost.block_count, code=x.code
        )
        for x in subkernels
    ]
    case_ids = {source: case_id for case_id, source in enumerate(dict.fromkeys(sources))}
    fused.lines.append("const unsigned partition = block;\nconst long long* next = static_args;")
    if len(case_ids) == len(sources):
        fused.args = [arg for subkernel in subkernels for arg in subkernel.args]
        fused.lines += [f"{{{source}}}" for source in sources]
        return fused
    # The time steps of a recurrence share their code.
    for subkernel, source in zip(subkernels, sources, strict=True):
        fused.args += [case_ids[source], *subkernel.args]
    fused.lines.append(f"#pragma unroll 1\nwhile (next < static_args + {len(fused.args)})")
    cases = (f"case {case_id}: {{{source}}} break;" for source, case_id in case_ids.items())
    fused.lines += ["switch (*next++) {", *cases, "}"]
    return fused


def can_share_kernel(subkernels: Sequence[SubKernel]) -> bool:
    arg_count = sum(len(subkernel.args) + 1 for subkernel in subkernels)
    return (
        len({subkernel.code for subkernel in subkernels}) <= _MAX_DISTINCT_SUBKERNELS
        and arg_count <= _MAX_KERNEL_ARGS // 2
    )


def partition_into_kernels(subkernels: Sequence[SubKernel]) -> list[list[SubKernel]]:
    """Group independent subkernels into few kernels, slowest first, with equal code adjacent.

    Tiled matmuls use many registers, which would lower the occupancy of large untiled subkernels,
    so those get a separate kernel.
    """
    is_large = (
        sum(x.cost.block_count for x in subkernels if not x.tile_bytes)
        > 2 * get_resident_block_count()
    )

    def get_sort_key(subkernel: SubKernel) -> tuple[bool, int, str]:
        return (
            is_large and not subkernel.tile_bytes,
            -subkernel.cost._replace(block_count=1).total_cycles,
            subkernel.code,
        )

    kernels: list[list[SubKernel]] = []
    for subkernel in sorted(subkernels, key=get_sort_key):
        starts_kernel = not kernels or get_sort_key(subkernel)[0] != get_sort_key(kernels[-1][0])[0]
        if starts_kernel or not can_share_kernel([*kernels[-1], subkernel]):
            kernels.append([])
        kernels[-1].append(subkernel)
    return kernels


def assemble_kernel(
    subkernels: Sequence[SubKernel], runtime_args_buffer: Buffer, runtime_arg_count: int
) -> tuple[str, int, list[KernelArg]]:
    """Return a kernel's source from its parameter list on, its block count and its arguments.

    If `runtime_arg_count` is nonzero, the kernel receives the runtime arguments and stores them in
    `runtime_args_buffer`. Otherwise it loads them from there.
    """
    args: list[KernelArg] = [*[RUNTIME_ARGS] * runtime_arg_count, Address(runtime_args_buffer)]
    body = [
        _STORE_RUNTIME_ARGS_TEMPLATE.format(size=runtime_arg_count)
        if runtime_arg_count
        else _LOAD_RUNTIME_ARGS_SOURCE
    ]
    block_count = 0
    for (code, blocks_per_subkernel), duplicates in itertools.groupby(
        subkernels, lambda x: (x.code, x.cost.block_count)
    ):
        group = list(duplicates)
        body.append(
            _SUBKERNEL_DISPATCH_TEMPLATE.format(
                first_block=block_count,
                first_arg=len(args),
                subkernel_count=len(group),
                block_count=blocks_per_subkernel,
                arg_count=len(group[0].args),
                code=code,
            )
        )
        args += [arg for subkernel in group for arg in subkernel.args]
        block_count += blocks_per_subkernel * len(group)
    if len(args) > _MAX_KERNEL_ARGS:
        raise UnsupportedGraphError(
            f"{len(args)} kernel arguments; the maximum is {_MAX_KERNEL_ARGS}"
        )
    shared_bytes = max([8 * THREADS_PER_BLOCK, *(subkernel.tile_bytes for subkernel in subkernels)])
    header = [
        f"(const __grid_constant__ KernelArgs<{len(args)}> params) {{",
        f"alignas(16) __shared__ long long shared_memory[{shared_bytes // 8}];",
    ]
    return "\n".join([*header, *body, "}"]), max(block_count, 1), args


def emit_random_fill(subkernel: SubKernel, fill: RandomFill) -> None:
    key, counter = (
        format_literal(x.data, x.dtype)
        if x.op == "constant"
        else subkernel.load_scalar(x.data, x.dtype)
        for x in (fill.key, fill.counter)
    )
    c_type, values_per_counter = C_TYPES[fill.out.dtype.name], 32 // fill.out.dtype.itemsize
    subkernel.cost = KernelCost(ceil_div(fill.out.size, values_per_counter * THREADS_PER_BLOCK), 1)
    subkernel.lines.append(f"""
        const int base_index = (block * THREADS + threadIdx.x) * {values_per_counter};
        const Philox bits = philox({key}, {counter} + base_index / {values_per_counter});
        #pragma unroll
        for (int i = 0; i < {values_per_counter}; ++i)
            if (base_index + i < {fill.out.size})
                {subkernel.get_pointer(fill.out)}[base_index + i] = to_uniform<{c_type}>(bits, i);
    """)
