"""The launch plan: a graph's schedule nodes, grouped into as few kernels as dependencies allow."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

from anygrad.backend import Array, Shape, dtypes
from anygrad.compiler.executable import UnsupportedGraphError
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad.compiler.ir.schedule import (
    BufferUser,
    CsrToCsc,
    DenseToCsr,
    ExternCall,
    FallbackCall,
    Loop,
    Matmul,
    RandomFill,
    describe_node,
    may_fail,
    mutates_inputs,
)
from anygrad.compiler.scheduling import make_plan
from anygrad.compiler.scheduling.memory_planning import Arena
from anygrad_cupy.codegen.block_fusion import BlockFusedLoops, fuse_row_local_loops, get_block_shape
from anygrad_cupy.codegen.copy_elision import elide_matmul_copies
from anygrad_cupy.codegen.cost_model import LAUNCH_CYCLES, get_resident_block_count, sm_count
from anygrad_cupy.codegen.csr_to_csc import lower_csr_to_csc
from anygrad_cupy.codegen.dense_to_csr import lower_dense_to_csr
from anygrad_cupy.codegen.dependency_levels import assign_dependency_levels, fuse_horizontally
from anygrad_cupy.codegen.gemm import Gemm, as_gemm
from anygrad_cupy.codegen.kernel_builder import (
    assemble_kernel,
    can_share_kernel,
    emit_random_fill,
    fuse_sequentially,
    partition_into_kernels,
)
from anygrad_cupy.codegen.loop_fission import split_loop
from anygrad_cupy.codegen.loops import LoopEmitter
from anygrad_cupy.codegen.scan_sort import lower_scan_or_sort
from anygrad_cupy.codegen.stream_scheduling import (
    ReadWriteSet,
    assign_streams,
    compute_predecessors,
)
from anygrad_cupy.codegen.subkernel import STATUS, KernelArg, KernelNode, RuntimeArgs, SubKernel
from anygrad_cupy.codegen.target import CudnnPlan, GpuTarget
from anygrad_cupy.cudnn.calls import CudnnCall
from anygrad_cupy.runtime.device_errors import DeviceErrorState

# Indices are 32-bit, and the excess threads of the last block index past the end.
_ELEMENT_COUNT_LIMIT = 2**31 - 2**12


class KernelLaunch(NamedTuple):
    """A launch of `block_count` blocks. Its only parameter is `args`, as 64-bit integers."""

    name: str
    block_count: int
    args: list[KernelArg]


class PlanTarget(Protocol):
    """The device properties that launch planning depends on."""

    error_state: DeviceErrorState
    sm_count: int

    def get_address(self, array: Array) -> int: ...
    def find_cudnn_plan(self, call: CudnnCall) -> CudnnPlan | None: ...


class LaunchPlan:
    """Kernels and library calls. `launches` may run in any order that `stream_assignments` allows.

    The first launch is always a kernel, whose arguments begin with the runtime arguments.
    """

    def __init__(
        self, graph: Graph, sparse_inputs: Collection[GraphNode], target: PlanTarget
    ) -> None:
        self.runtime_args = RuntimeArgs.from_graph(graph, target.get_address)
        self._get_check_id = target.error_state.get_check_id
        sm_count.set(target.sm_count)
        gpu_target = GpuTarget(self.runtime_args, target.find_cudnn_plan)
        self.plan = make_plan(graph, gpu_target, sparse_inputs)
        # A CUDA graph is static, so loops that the plan defers to a `.grad` read run on every call.
        planned_nodes = [*self.plan.nodes, *self.plan.deferred_loops.values()]
        nodes = [x for node in planned_nodes for x in _expand_node(node)]
        _check_index_range(graph, nodes)
        nodes = fuse_row_local_loops(elide_matmul_copies(nodes, self.plan.persistent_buffers))
        self.runtime_args_buffer = Buffer(dtypes.int64, self.runtime_args.size)
        levels = [
            fuse_horizontally(x)
            for x in assign_dependency_levels(nodes, set(self.plan.persistent_buffers))
        ]
        self._gemms = {node: as_gemm(node) for node in nodes if isinstance(node, Matmul)}
        pointer_arrays = [
            gemm.pointer_array for gemm in self._gemms.values() if gemm.pointer_array is not None
        ]
        self.arena = Arena(
            levels, [self.runtime_args_buffer, *pointer_arrays, *self.plan.persistent_buffers]
        )
        self.sources: dict[str, str] = {}  # By kernel name.
        self.launches: list[KernelLaunch | Gemm | ExternCall] = []
        self.descriptions: list[str] = []
        self._kernel_names: dict[str, str] = {}
        self._read_write_sets: list[ReadWriteSet] = []
        self._build_launches(levels)
        self.stream_assignments = assign_streams(
            compute_predecessors(self._read_write_sets, self.arena.offsets)
        )

    def _build_launches(self, levels: list[list[BufferUser]]) -> None:
        """Fuse each level horizontally, and consecutive single-block levels sequentially."""
        pending_levels: list[list[SubKernel]] = []

        def flush_pending_levels() -> None:
            subkernels = [*chain(*pending_levels)]
            self._add_kernel(
                [fuse_sequentially(self.runtime_args, subkernels, 1)]
                if len(pending_levels) > 1
                else subkernels
            )
            pending_levels.clear()

        for level in levels:
            library_calls = [node for node in level if isinstance(node, Matmul | ExternCall)]
            subkernels = [self._emit_subkernel(node) for node in level if node not in library_calls]
            use_single_block = _should_use_single_block(subkernels)
            if pending_levels and not (
                use_single_block and can_share_kernel([*chain(*pending_levels), *subkernels])
            ):
                flush_pending_levels()
            if use_single_block:
                pending_levels.append(subkernels)
            else:
                for group in partition_into_kernels(subkernels):
                    self._add_kernel(group)
            if library_calls and (pending_levels or not self.launches):
                flush_pending_levels()
            for node in library_calls:
                self._add_library_call(node)
        if pending_levels or not self.launches:
            flush_pending_levels()

    def _add_library_call(self, node: Matmul | ExternCall) -> None:
        if isinstance(node, Matmul):
            self.launches.append(self._gemms[node])
            self._read_write_sets.append(ReadWriteSet(node.reads, [*node.writes, "workspace"]))
            self.descriptions.append(f"cuBLAS: {describe_node(node)}")
        else:
            self.launches.append(node)
            self._read_write_sets.append(ReadWriteSet(node.reads, node.writes))
            self.descriptions.append(f"cuDNN: {describe_node(node)}")

    def _emit_subkernel(self, node: BufferUser, block_shape: Shape | None = None) -> SubKernel:
        if isinstance(node, BlockFusedLoops):
            loop_subkernels = [
                self._emit_subkernel(x, get_block_shape(x.shape, node.block_count))
                for x in node.loops
            ]
            return fuse_sequentially(self.runtime_args, loop_subkernels, node.block_count)
        assert isinstance(node, Loop | RandomFill | KernelNode)
        description = node.description if isinstance(node, KernelNode) else describe_node(node)
        subkernel = SubKernel(self.runtime_args, description)
        subkernel.nodes = [node]
        if isinstance(node, Loop):
            LoopEmitter(subkernel, node, self._get_check_id, block_shape).emit_kernel()
        elif isinstance(node, RandomFill):
            emit_random_fill(subkernel, node)
        else:
            node.emit_kernel(subkernel)
        return subkernel

    def _add_kernel(self, subkernels: Sequence[SubKernel]) -> None:
        runtime_arg_count = 0 if self.launches else self.runtime_args.size
        source, block_count, args = assemble_kernel(
            subkernels, self.runtime_args_buffer, runtime_arg_count
        )
        name = self._kernel_names.setdefault(source, f"kernel{len(self._kernel_names)}")
        # A small grid gains nothing from occupancy, so allow more registers to avoid spills.
        min_blocks_per_sm = 1 if block_count <= sm_count.get() else 2
        hint = f", {min_blocks_per_sm}" if block_count <= get_resident_block_count() else ""
        bounds = f"__launch_bounds__(THREADS{hint})"
        self.sources[name] = f'extern "C" __global__ void {bounds} {name}{source}'
        self.launches.append(KernelLaunch(name, block_count, args))
        self._read_write_sets.append(
            _compute_read_write_set([node for subkernel in subkernels for node in subkernel.nodes])
        )
        self.descriptions += [
            f"{name} on {block_count} blocks:",
            *(f"  {subkernel.description}" for subkernel in subkernels),
        ]


def _expand_node(node: BufferUser) -> Sequence[BufferUser]:
    if isinstance(node, DenseToCsr):
        return lower_dense_to_csr(node)
    if isinstance(node, CsrToCsc):
        return lower_csr_to_csc(node)
    if isinstance(node, Loop):
        return split_loop(node)
    return [lower_scan_or_sort(node) if isinstance(node, FallbackCall) else node]


def _compute_read_write_set(nodes: Sequence[BufferUser]) -> ReadWriteSet:
    reads: list[Buffer | str] = [buffer for node in nodes for buffer in node.reads]
    writes: list[Buffer | str] = [buffer for node in nodes for buffer in node.writes]
    if any(map(mutates_inputs, nodes)):
        reads.append(STATUS)
    if any(map(may_fail, nodes)):
        writes.append(STATUS)
    return ReadWriteSet(reads, writes)


def _check_index_range(graph: Graph, nodes: Sequence[BufferUser]) -> None:
    """Raise unless all indices fit in 32 bits.

    Temporaries count too: the copy of a broadcast matmul operand can exceed every graph node in
    size.
    """
    extents = [node.size for node in graph.nodes]
    extents += [buffer.size for node in nodes for buffer in node.writes]
    extents += [
        sum(abs(s) * n for s, n in zip(e.strides or (), e.node.shape, strict=True))
        for e in graph.inputs
    ]
    if (extent := max(extents, default=0)) >= _ELEMENT_COUNT_LIMIT:
        raise UnsupportedGraphError(
            f"an array of {extent} elements; 32-bit indexing allows {_ELEMENT_COUNT_LIMIT - 1}"
        )


def _should_use_single_block(subkernels: Sequence[SubKernel]) -> bool:
    """Return whether running `subkernels` in one block costs less than the launch it may save."""
    if not subkernels or not can_share_kernel(subkernels):
        return False
    single_block_cycles = sum(
        subkernel.cost.to_single_block().total_cycles for subkernel in subkernels
    )
    return (
        single_block_cycles - max(subkernel.cost.total_cycles for subkernel in subkernels)
        <= LAUNCH_CYCLES // 2
    )
