"""The cases that `interfaces.py` times in a subprocess, shared by anygrad and PyTorch."""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from bench.frameworks import FRAMEWORKS, LibraryAdapter, TrainingSetup
from bench.measure import MIN_RUN_COUNT, measure_epoch_seconds, serve_jobs
from bench.models import get_loss_function
from bench.report import Result
from bench.workloads import WORKLOADS, Workload

EPOCHS = 12
WARMUP_CALL_COUNT = 5


class Timing(NamedTuple):
    checksums: list[float]  # Must match across libraries.
    seconds: float
    warmup_seconds: float


@dataclass(frozen=True)
class CaseContext:
    """One framework on one input."""

    adapter: LibraryAdapter
    package: Any  # anygrad or torch.
    mode: str
    workload: Workload
    seconds: float

    def build_model(self) -> Any:
        return import_module(type(self.adapter).__module__).build_initialized_model(self.workload)

    def make_examples(self) -> list[Any]:
        return [self.package.tensor(array) for array in self.workload.make_examples()]

    def make_batch(self) -> list[Any]:
        return [self.package.tensor(array) for array in self.workload.make_batches()[0]]

    def make_dataset(self) -> Any:
        return self.package.utils.data.TensorDataset(*self.make_examples())

    def apply_mode(self, function: Any) -> Any:
        if self.mode == "eager":
            return function
        return self.package.compile(function, fullgraph=True, dynamic=False)

    def time_call(self, call: Callable[[], Any], get_tensors: Callable[[Any], Any]) -> Timing:
        start = perf_counter()
        for _ in range(WARMUP_CALL_COUNT):
            call()
        warmup_seconds = perf_counter() - start
        checksums = [float(np.abs(t.numpy()).sum(dtype=float)) for t in get_tensors(call())]
        setup = TrainingSetup(call, lambda seed: [()], lambda: None)
        return Timing(checksums, measure_epoch_seconds(setup, self.seconds), warmup_seconds)


def time_inference(context: CaseContext) -> Timing:
    model, (x, _) = context.apply_mode(context.build_model().eval()), context.make_batch()
    with context.package.no_grad():
        return context.time_call(partial(model, x), lambda output: [output])


def time_per_sample_gradients(context: CaseContext) -> Timing:
    func, model = context.package.func, context.build_model()
    loss_function = get_loss_function(context.package, context.workload)
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def compute_loss(values: dict[str, Any], x: Any, y: Any) -> Any:
        return loss_function(func.functional_call(model, values, (x[None],)), y[None])

    compute_gradients = context.apply_mode(func.vmap(func.grad(compute_loss), in_dims=(None, 0, 0)))
    return context.time_call(
        partial(compute_gradients, parameters, *context.make_batch()), dict.values
    )


def time_loader(context: CaseContext) -> Timing:
    batch_size = context.workload.batch_size
    batches = context.package.utils.data.DataLoader(
        context.make_dataset(), batch_size, shuffle=True
    )

    def iterate_epoch() -> None:
        for _ in batches:
            pass

    return context.time_call(
        iterate_epoch, lambda _: [context.package.cat([x for x, _ in batches])]
    )


def time_checkpoint(context: CaseContext, *, is_load: bool) -> Timing:
    state = context.build_model().state_dict()
    with TemporaryDirectory() as directory:
        path = Path(directory, "model")
        save, load = partial(context.package.save, state, path), partial(context.package.load, path)
        save()
        return context.time_call(load if is_load else save, lambda _: load().values())


def time_epoch(context: CaseContext) -> Timing:
    """Time epochs between loader restarts, because every call of `fit` includes compilation."""
    epoch_start_times: list[float] = []

    class TimestampingLoader(context.package.utils.data.DataLoader):
        def __iter__(self) -> Iterator[Any]:
            epoch_start_times.append(perf_counter())
            return super().__iter__()

    workload, epochs = context.workload, EPOCHS if context.seconds else 1 + MIN_RUN_COUNT
    batches = TimestampingLoader(context.make_dataset(), workload.batch_size)
    if context.mode == "fit":
        from bench.anygrad_adapter import build_optimizer

        model, loss_function = context.build_model(), get_loss_function(context.package, workload)
        optimizer = build_optimizer(model, workload)
        history = context.package.fit(
            model, loss_function, optimizer, batches, epochs=epochs, progress=False
        )
        first_loss = history["loss"][0]
    else:
        step = context.adapter.prepare_training(context.mode, workload).step
        first_loss = statistics.fmean(step(x, y).item() for x, y in batches)
        for _ in range(epochs - 1):
            for x, y in batches:
                step(x, y)
    first_epoch_seconds, *later_epoch_seconds = np.diff(
        [*epoch_start_times, perf_counter()]
    ).tolist()
    return Timing([first_loss], statistics.median(later_epoch_seconds), first_epoch_seconds)


class Case(NamedTuple):
    run_benchmark: Callable[[CaseContext], Timing]
    workload: Workload
    modes: tuple[str, ...]


def _generate_cases() -> Iterator[tuple[str, Case]]:
    all_modes, eager_only = ("compiled", "eager"), ("eager",)
    for name in ("tabular", "wide"):
        for row_count in (1, 1024):
            workload = replace(WORKLOADS[name], batch_size=row_count)
            yield (
                f"inference: {name}, batch {row_count:,}",
                Case(time_inference, workload, all_modes),
            )
    for row_count in (1024, 16_384):
        workload = replace(WORKLOADS["tabular"], shuffled_rows=row_count, lr=0.001)
        yield f"fit: tabular, {row_count:,} rows", Case(time_epoch, workload, ("fit", *all_modes))
    for name, row_count in (("tabular", 1024), ("mlp", 16_384)):
        workload = replace(WORKLOADS[name], shuffled_rows=row_count)
        yield f"loader: {name}, {row_count:,} rows", Case(time_loader, workload, eager_only)
    for name in ("tabular", "mlp"):
        yield f"vmap: {name}", Case(time_per_sample_gradients, WORKLOADS[name], all_modes)
    for operation in ("save", "load"):
        for name in ("tabular", "gpt-10m"):
            time_operation = partial(time_checkpoint, is_load=operation == "load")
            yield f"{operation}: {name}", Case(time_operation, WORKLOADS[name], eager_only)


CASES = dict(_generate_cases())


def main(seconds: float, **request: Any) -> None:
    def measure_job(adapter: LibraryAdapter, framework: str, name: str) -> Result:
        case, config = CASES[name], FRAMEWORKS[framework]
        context = CaseContext(
            adapter, import_module(config.library), config.mode, case.workload, seconds
        )
        return Result(framework, name, *case.run_benchmark(context))

    serve_jobs(measure_job, backend="numpy", **request)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
