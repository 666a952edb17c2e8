"""The benchmarked frameworks, and the interface that each library's adapter implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from bench.workloads import Workload

LIBRARIES = {
    "anygrad": "bench.anygrad_adapter:AnygradAdapter",
    "torch": "bench.torch_adapter:TorchAdapter",
    "jax": "bench.jax_adapter:JaxAdapter",
}


@dataclass(frozen=True)
class FrameworkConfig:
    library: str
    mode: str
    backends: tuple[str, ...] = ("numpy", "cupy")


# In execution order. torch.compile starts slowest, so it follows PyTorch's other modes: a timeout
# then drops its results first.
FRAMEWORKS = {
    "anygrad fit": FrameworkConfig("anygrad", "fit", ()),  # Only interfaces.py runs it.
    "anygrad compiled": FrameworkConfig("anygrad", "compiled"),
    "anygrad eager": FrameworkConfig("anygrad", "eager"),
    "PyTorch eager": FrameworkConfig("torch", "eager"),
    "PyTorch CUDA graph": FrameworkConfig("torch", "graph", ("cupy",)),
    "torch.compile": FrameworkConfig("torch", "compiled"),
    "jax.jit": FrameworkConfig("jax", "compiled"),
}


@dataclass(frozen=True)
class TrainingSetup:
    """A workload, ready to run."""

    step: Callable[..., Any]
    """Train on one batch and return the loss, without synchronizing the device."""

    batches: Callable[[int | None], Iterable[Sequence[Any]]]
    """Return one epoch's batches. If shuffled, a seed selects `Workload.get_row_order(seed)`, and
    None allows any order."""

    synchronize: Callable[[], object]


class LibraryAdapter(Protocol):
    """A library's adapter, constructed once per process from the backend name."""

    def describe_environment(self) -> dict[str, str]:
        """Return the library versions and the hardware."""

    def prepare_training(self, mode: str, workload: Workload) -> TrainingSetup: ...

    def release_memory(self) -> None:
        """Free earlier workloads' memory and reset the peak. Raise after a GPU fault."""

    def get_peak_bytes(self) -> int | None:
        """Return the peak GPU memory since `release_memory`, or None if unavailable."""
