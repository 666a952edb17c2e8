"""The workloads in anygrad, as a user would write them."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec

import numpy as np

import anygrad
from anygrad import Tensor, nn
from anygrad.models import DynamicFFN
from anygrad.utils.data import DataLoader, TensorDataset
from bench.frameworks import TrainingSetup
from bench.models import build_model, make_forward
from bench.workloads import Workload


def _create_model(workload: Workload) -> nn.Module:
    if workload.model != "dynamic_ffn":
        return build_model(anygrad, workload)
    inputs, *hidden, outputs = workload.widths
    return DynamicFFN(len(hidden), inputs, hidden[0], outputs)


def build_initialized_model(workload: Workload) -> nn.Module:
    model = _create_model(workload)
    for parameter, value in zip(model.parameters(), workload.make_parameters(), strict=True):
        parameter.assign(value)
    return model


def build_optimizer(model: nn.Module, workload: Workload) -> anygrad.optim.Optimizer:
    decay_group = {"params": model.weights(), "weight_decay": workload.weight_decay}
    groups = [decay_group, {"params": model.biases(), "weight_decay": 0.0}]
    return getattr(anygrad.optim, workload.optimizer)(groups, lr=workload.lr)


class AnygradAdapter:
    def __init__(self, backend: str) -> None:
        anygrad.set_backend(backend)
        self.on_gpu = backend == "cupy"
        if self.on_gpu:
            import cupy

            self.cupy = cupy

    def describe_environment(self) -> dict[str, str]:
        environment = {
            "anygrad": anygrad.__version__,
            "NumPy": np.__version__,
            "BLAS": _describe_blas(),
        }
        if self.on_gpu:
            runtime = self.cupy.cuda.runtime
            environment["CuPy"] = f"{self.cupy.__version__}, CUDA {runtime.runtimeGetVersion()}"
            environment["GPU"] = runtime.getDeviceProperties(0)["name"].decode()
        return environment | {
            name: os.environ[name]
            for name in os.environ
            if name.startswith("ANYGRAD_") and name != "ANYGRAD_CACHE_DIR"
        }

    def prepare_training(self, mode: str, workload: Workload) -> TrainingSetup:
        model = build_initialized_model(workload)
        run_forward = make_forward(anygrad, workload, model, "cuda" if self.on_gpu else "cpu")
        optimizer = build_optimizer(model, workload)

        def run_step(x: Tensor, y: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = run_forward(x, y)
            loss.backward()
            optimizer.step()
            return loss

        train_step = anygrad.compile(run_step, fullgraph=True) if mode == "compiled" else run_step
        return TrainingSetup(train_step, _make_batch_source(workload), self.synchronize)

    def synchronize(self) -> None:
        if self.on_gpu:
            anygrad.cuda.synchronize()

    def release_memory(self) -> None:
        self.synchronize()
        gc.collect()
        if self.on_gpu:
            anygrad.cuda.empty_cache()
            anygrad.cuda.reset_peak_memory_stats()

    def get_peak_bytes(self) -> int | None:
        return anygrad.cuda.max_memory_allocated() if self.on_gpu else None


def _make_batch_source(workload: Workload) -> Callable[[int | None], Iterable[Sequence[Tensor]]]:
    if not workload.shuffled_rows:
        batches = [(anygrad.tensor(x), anygrad.tensor(y)) for x, y in workload.make_batches()]
        return lambda seed: batches
    dataset = TensorDataset(*map(anygrad.as_tensor, workload.make_examples()))
    generator = anygrad.Generator()
    loader = DataLoader(dataset, workload.batch_size, shuffle=True, generator=generator)

    def get_epoch_batches(seed: int | None) -> DataLoader:
        if seed is not None:
            generator.manual_seed(seed)
        return loader

    return get_epoch_batches


def _describe_blas() -> str:
    if find_spec("threadpoolctl") is None:
        return "unknown (threadpoolctl is not installed)"
    from threadpoolctl import threadpool_info

    descriptions = [
        f"{pool['internal_api']} {pool['version']}, "
        f"{pool.get('architecture', 'unknown')} kernel, {pool['num_threads']} threads"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    return "; ".join(descriptions) or "unknown"
