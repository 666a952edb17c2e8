"""Time one library on random architectures, in a subprocess that `architectures.py` starts."""

from __future__ import annotations

import importlib
import json
import math
import sys
from random import Random
from typing import Any

import numpy as np

from bench.architecture_families import CLASS_COUNT, FAMILIES
from bench.frameworks import FRAMEWORKS, TrainingSetup
from bench.measure import measure_epoch_seconds, run_first_steps, serve_jobs
from bench.report import Result

_BATCH_COUNT = 2
_LOSS_TOLERANCE = 5e-3


def prepare_training(framework: str, name: str) -> TrainingSetup:
    """Return the step of the architecture `name`, which is `family~seed`."""
    config, rng = FRAMEWORKS[framework], np.random.default_rng(0)
    library: Any = importlib.import_module(config.library)
    architecture = FAMILIES[name.partition("~")[0]](library, Random(name))
    model = architecture.model
    for key, parameter in model.named_parameters():
        values = rng.standard_normal(parameter.shape, np.float32)
        values *= 0.1 if parameter.ndim == 1 else math.prod(parameter.shape[1:]) ** -0.5
        values += parameter.ndim == 1 and key.endswith("weight")
        parameter.detach().copy_(library.tensor(values))
    if config.library == "torch" and len(architecture.input_shape) == 4:
        model = model.to(memory_format=library.channels_last)
    optimizer = library.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def make_batch() -> tuple[Any, Any]:
        x = rng.standard_normal(architecture.input_shape, np.float32)
        y = rng.integers(CLASS_COUNT, size=architecture.target_shape)
        inputs = np.roll(y, 1) if architecture.has_token_input else x
        return library.tensor(inputs), library.tensor(y)

    def run_step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    batches = [make_batch() for _ in range(_BATCH_COUNT)]
    step = library.compile(run_step, fullgraph=True) if config.mode == "compiled" else run_step
    return TrainingSetup(step, lambda seed: batches, lambda: None)


def main(seconds: float, **request: Any) -> None:
    def measure_job(adapter: object, framework: str, name: str) -> Result:
        training = prepare_training(framework, name)
        losses, startup_seconds = run_first_steps(training)
        step_seconds = measure_epoch_seconds(training, seconds) / _BATCH_COUNT
        return Result(
            framework, name, losses, step_seconds, startup_seconds, loss_tolerance=_LOSS_TOLERANCE
        )

    serve_jobs(measure_job, **request)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
