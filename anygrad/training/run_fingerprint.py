"""The fingerprint of a run, which detects a mismatched checkpoint or rank.

Its keys and values are stored in checkpoints and compared on resume. Every string in this module is
therefore part of the checkpoint format, and must not change.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from anygrad.core.tensor import Tensor
from anygrad.distributed.model_signature import describe_layer, describe_layers, strip_addresses
from anygrad.nn import Module
from anygrad.training.data.dataset_fingerprint import hash_loader_rows
from anygrad.training.data.hashing import compute_hash, describe_data
from anygrad.training.data.samplers import UnshardedSampler, get_sampler
from anygrad.training.metrics import get_metric_name
from anygrad.training.model_state import ModelState
from anygrad.training.trainer import Trainer
from anygrad.utils.data import DistributedSampler

_DISTRIBUTED_BATCH_SIZE = "that of the ranks' loaders"  # Independent of the world size.
_REQUIRES_GRAD_SUFFIXES = {True: " with a gradient", False: ""}
_SCHEDULER_COUNTER_KEYS = frozenset({"last_epoch", "_step_count", "_last_lr", "T_cur", "T_i"})


def describe_inputs(
    trainer: Trainer, settings: Mapping[str, Any], *, is_version_1: bool = False
) -> dict[str, str]:
    """Return the fingerprint of the settings and data, which are constant during a run."""
    fingerprint = {name: format_value(value) for name, value in settings.items()}
    version_1_model = trainer.model if is_version_1 else None
    runners = {
        "training data": trainer.training_runner,
        "validation data": trainer.validation_runner,
    }
    for name, runner in runners.items():
        fingerprint[name] = (
            "none" if runner is None else describe_data(runner.batch_source, version_1_model)
        )
    loader = trainer.training_runner.batch_source.loader
    batch_size, sampler_name = format_value(loader.batch_size), type(loader.sampler).__name__
    if isinstance(get_sampler(loader), DistributedSampler | UnshardedSampler):
        batch_size, sampler_name = _DISTRIBUTED_BATCH_SIZE, "DistributedSampler"
    return fingerprint | {
        "batch_size": batch_size,
        "order of rows": f"{sampler_name}, drop_last={loader.drop_last}",
        "columns": format_value([trainer.columns.inputs, trainer.columns.target]),
        "number of generators": format_value(
            len(trainer.get_stateful_components()["random"].generators)
        ),
    }


def describe_contents(trainer: Trainer, *, read_iterable: bool = True) -> dict[str, str]:
    """Return a hash of the rows that each dataset returns. A version 1 checkpoint has none."""
    runners = {"training": trainer.training_runner, "validation": trainer.validation_runner}
    return {
        f"content of the {name} data": hash_loader_rows(runner.batch_source.loader, read_iterable)
        for name, runner in runners.items()
        if runner is not None
    }


def describe_objects(trainer: Trainer, *, for_ranks: bool = False) -> dict[str, str]:
    """Return the fingerprint of the model, optimizer and scheduler, which callbacks may change."""
    tensors = ModelState(trainer.model, trainer.optimizer).get_named_tensors()
    names = {tensor: name for name, tensor in tensors.items()}
    fingerprint = {
        f"model's {name}": f"{x.dtype} {tuple(x.shape)}{_REQUIRES_GRAD_SUFFIXES[x.requires_grad]}"
        for name, x in tensors.items()
    }
    fingerprint |= describe_layers(trainer.model, built_in_settings_only=for_ranks)
    fingerprint["optimizer"] = type(trainer.optimizer).__name__
    for i, group in enumerate(trainer.optimizer.param_groups):
        scheduled_keys = {"lr"} if trainer.schedule and "initial_lr" in group else set()
        scheduled_keys |= {"momentum", "betas"} if "base_momentum" in group else set()
        options = {**group, "params": [names[parameter] for parameter in group["params"]]}
        for key in sorted(options.keys() - scheduled_keys, key=str):
            fingerprint[f"{key} of parameter group {i}"] = format_value(options[key])
    if trainer.schedule is not None:
        scheduler = trainer.schedule.scheduler
        interval = "batch" if trainer.schedule.is_per_batch else "epoch"
        fingerprint["scheduler"] = f"{type(scheduler).__name__}, each {interval}"
        for key, value in _strip_counters(scheduler.state_dict()).items():
            fingerprint[f"scheduler's {key}"] = format_value(value)
    return fingerprint


def _strip_counters(state: Any) -> Any:
    if isinstance(state, list):
        return list(map(_strip_counters, state))
    if not isinstance(state, dict):
        return state
    return {
        key: _strip_counters(value)
        for key, value in state.items()
        if key not in _SCHEDULER_COUNTER_KEYS
    }


def format_value(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"values {compute_hash([value])}"
    if isinstance(value, Mapping):
        return (
            "{" + ", ".join(f"{key!r}: {format_value(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, Module):
        options = {k: v for k, v in vars(value).items() if isinstance(v, int | float | str)}
        options.pop("training", None)
        return describe_layer(value) + format_value(options | dict(value.named_buffers()))
    if isinstance(value, partial):
        return format_value(value.func) + format_value([*value.args, value.keywords])
    if callable(value):
        return get_metric_name(value)
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return strip_addresses(text).removesuffix(".0")
