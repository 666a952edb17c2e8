"""The content of the version 1 files in this directory.

They were written by commit 3b5256e. Do not regenerate them with a later commit:

    PYTHONPATH=CHECKOUT:CHECKOUT/backends python make_version_1.py
"""

import copy
import math
import random
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np

import anygrad
from anygrad import nn, optim
from anygrad.optim import lr_scheduler, swa_utils

DTYPE_VALUES = {
    "bool": [True, False],
    "uint8": [0, 255],
    "int8": [-128, 127],
    "int16": [-(2**15), 2**15 - 1],
    "int32": [-(2**31), 2**31 - 1],
    "int64": [-(2**63), 2**63 - 1],
    "float16": [65504.0, 2.0**-24, -0.0, math.inf, math.nan],
    "bfloat16": [2.0**127, 1 + 2.0**-7, -0.0, -math.inf, math.nan],
    "float32": [2.0**-126, 1 + 2.0**-23, -0.0, math.inf, math.nan],
    "float64": [1e300, 0.1, -0.0, -math.inf, math.nan],
}
OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01, "l1": 0.001},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adamax": {},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
}
SCHEDULERS = {
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "MultiStepLR": {"milestones": [2, 4]},
    "ExponentialLR": {"gamma": 0.9},
    "LinearLR": {},
    "ConstantLR": {"total_iters": 4},
    "PolynomialLR": {"total_iters": 8, "power": 2},
    "CosineAnnealingLR": {"T_max": 8},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 10},
    "LambdaLR": {"lr_lambda": lambda epoch: 1 / (1 + epoch)},
    "MultiplicativeLR": {"lr_lambda": lambda epoch: 0.9},
    "ReduceLROnPlateau": {"patience": 3},
    "SequentialLR": {"milestones": [4]},
    "ChainedScheduler": {},
}
RUN_NAMES = [*OPTIMIZERS, *SCHEDULERS]
STEP_COUNT = 3


def make_python_values():
    nested = 0
    for _ in range(63):
        nested = [nested]
    dtypes = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
    return {
        "scalars": [None, True, 2**70, -0.0, 0.1, math.inf, -math.inf, math.nan, "é\n", b"\0\xff"],
        "collections": [(), [], {}, (1, [2]), {3}, frozenset({4}), OrderedDict(b=1, a=2)],
        "keys": {1: 0, "1": 1, None: 2, (0, "a"): 3, 0.5: 4, "\udcff": 5, "tensor": 6},
        "types": [anygrad.Size([2, 3]), anygrad.bfloat16, anygrad.device("cuda:1")],
        "arrays": [np.arange(4).reshape(2, 2).astype(dtype) for dtype in dtypes],
        "generators": [random.Random(0).getstate()[1][:4], np.random.PCG64(0).state],
        "nested": nested,
    }


def make_tensors():
    matrix, parameter = anygrad.arange(6.0).reshape(2, 3), nn.Parameter(anygrad.ones(2))
    return {
        "views": [matrix, matrix.T, matrix[:, ::2], matrix[0].expand(2, 3)],
        "shapes": [matrix[1, 2], matrix[:0]],
        "tied": [parameter, parameter, parameter.detach()],
        "flags": [nn.Parameter(anygrad.ones(1), False), anygrad.ones(1, requires_grad=True)],
        "names": {"a.b": anygrad.tensor(1), "a": {"b": anygrad.tensor(2)}},
        "__metadata__": anygrad.tensor(3),
    }


def make_run(name, dtype=anygrad.float32):
    """Return a model, its optimizer, its scheduler and its weight average, by name."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)).to(dtype)
    optimizer_name = name if name in OPTIMIZERS else "SGD"
    optimizer = getattr(optim, optimizer_name)(
        model.parameters(), lr=0.05, **OPTIMIZERS[optimizer_name]
    )
    scheduler_name = name if name in SCHEDULERS else "StepLR"
    scheduler_class, options = getattr(lr_scheduler, scheduler_name), SCHEDULERS[scheduler_name]
    if name in ("SequentialLR", "ChainedScheduler"):
        children = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        scheduler = scheduler_class(optimizer=optimizer, schedulers=children, **options)
    else:
        scheduler = scheduler_class(optimizer, **options)
    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return run | ({"average": swa_utils.AveragedModel(model)} if name in OPTIMIZERS else {})


def train_run(run):
    """Take `STEP_COUNT` steps on random batches, and return the weights and learning rates."""
    model, optimizer, scheduler = run["model"], run["optimizer"], run["scheduler"]
    learning_rates = []
    for _ in range(STEP_COUNT):
        inputs = anygrad.rand(8, 2).to(model[0].weight.dtype)
        optimizer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(1.0)
        else:
            scheduler.step()
        learning_rates.append(optimizer.param_groups[0]["lr"])
        if "average" in run:
            run["average"].update_parameters(model)
    tensors = [*model.state_dict().values()]
    if "average" in run:
        tensors += [run["average"].n_averaged, *run["average"].module.state_dict().values()]
    return learning_rates + [x for tensor in tensors for x in tensor.double().flatten().tolist()]


def make_run_checkpoint(name, dtype=anygrad.float32):
    """Return a run's state, and the values that it reaches without an interruption."""
    anygrad.manual_seed(0)
    train_run(run := make_run(name, dtype))
    states = copy.deepcopy({key: component.state_dict() for key, component in run.items()})
    return {"states": states, "rng_state": anygrad.get_rng_state(), "expected": train_run(run)}


def write_files(directory):
    scaler = anygrad.GradScaler("cpu", init_scale=8.0, growth_interval=7)
    point = namedtuple("Point", "x y")(np.float32(0.5), np.int64(3))
    sparse = anygrad.tensor([[0.0, 1.0], [2.0, 0.0]]).to_sparse()  # Saved as its components.
    contents = {
        "values": make_python_values(),
        "tensors": make_tensors(),
        "dtypes": {
            name: anygrad.tensor(values, dtype=getattr(anygrad, name))
            for name, values in DTYPE_VALUES.items()
        },
        "single_tensor": anygrad.tensor([1.5]),
        "other": {
            "scaler": scaler.state_dict(),
            "point": point,
            "sparse": (sparse.crow_indices(), sparse.col_indices(), sparse.values(), sparse.shape),
        },
        "runs": {name: make_run_checkpoint(name) for name in RUN_NAMES},
        "bfloat16_runs": {name: make_run_checkpoint(name, anygrad.bfloat16) for name in OPTIMIZERS},
    }
    for name, content in contents.items():
        anygrad.save(content, directory / f"{name}.safetensors")


if __name__ == "__main__":
    write_files(Path(__file__).parent)
