"""How a composite op is described to the runtime: a list of kernel launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from anygrad.backend import Shape
from anygrad.backend.extern import ExternOp, TensorSpec

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo

_MAX_CACHED_PLANS = 4096


class KernelLaunch(NamedTuple):
    """One parallel loop over `task_count` independent tasks.

    `emit(kernel, pointers, arguments, *config)` writes the code for tasks `kernel.begin` to
    `kernel.end`. It is called once for each `config`, so the code may depend on nothing else.
    `pointers` are the op's operands, then its results, then its workspace. `arguments` arrive as
    `Index` values if they are integers, and as doubles otherwise.
    """

    emit: Callable[..., None]
    config: tuple[Hashable, ...]
    arguments: tuple[int | float, ...]
    task_count: int
    estimated_cycles: int  # For all tasks on one core. It decides whether to use several threads.
    table: tuple[int, ...] = ()  # Stored after `arguments`, for the kernel to index at run time.


class KernelPlan(NamedTuple):
    """Launches that run in order. They must write every element of the dense `results`."""

    launches: tuple[KernelLaunch, ...]
    results: tuple[TensorSpec, ...]
    workspace_bytes: int = 0  # Aligned to 64 bytes, and uninitialised.


class KernelFamily(Protocol):
    """The functions of a module that implements some extern ops. It must not import LLVM."""

    def supports_op(self, op: ExternOp, shapes: tuple[Shape, ...], dtype: str) -> bool:
        """Return whether to use a kernel. `dtype` is that of the first operand."""

    def get_dim_order(self, op: ExternOp, ndim: int) -> Shape:
        """Return the memory order, outermost axis first, in which to store an operand."""

    def can_read(self, op: ExternOp, index: int, operand: TensorSpec) -> bool:
        """Return whether the kernels can read operand `index` in place, at any alignment."""

    def make_plan(
        self, op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
    ) -> KernelPlan:
        """Return the launches of `op` for operands that are readable or dense."""


@cache
def find_family(op_name: str) -> KernelFamily | None:
    module_name = f"{__package__}.{op_name.partition('_')[0]}"
    return cast(KernelFamily, import_module(module_name)) if find_spec(module_name) else None


def get_family(op: ExternOp) -> KernelFamily:
    family = find_family(op.name)
    assert family is not None
    return family


@lru_cache(_MAX_CACHED_PLANS)
def get_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    return get_family(op).make_plan(op, operands, cpu, thread_count)
