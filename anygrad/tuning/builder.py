"""Argument routing and result validation for the user's `build` function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from anygrad.core.storage import Storage
from anygrad.nn import Module
from anygrad.optim import Optimizer
from anygrad.optim.lr_scheduler import LRScheduler
from anygrad.training import fit
from anygrad.training.data.loaders import TRAINING_BATCH_SIZE
from anygrad.tuning.param_grid import Options
from anygrad.utils.data.sampler import count_batches, validate_positive_int

BuildFunction: TypeAlias = Callable[..., tuple[Any, ...]]

FIT_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(fit).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}
_SHARED_OPTIONS = {
    "validation_data", "validation_split", "target", "sample_weight", "metrics", "mode", "progress",
}  # fmt: skip
_PER_TRIAL_OPTIONS = FIT_DEFAULTS.keys() - _SHARED_OPTIONS - {"checkpoint"}
_SWEEPABLE_OPTIONS = _PER_TRIAL_OPTIONS - {"scheduler"}
_INJECTED_ARGUMENTS = ("epochs", "batch_size", "steps_per_epoch")
"""Passed to a build function that declares them, so that it can size a learning-rate schedule."""


class SharedModelError(ValueError):
    """`build` returned the same trainable or mutated tensors for two trials."""


class BuildResult(NamedTuple):
    model: Module
    optimizer: Optimizer
    fit_options: dict[str, Any]


class TrialBuilder:
    """Creates each trial's model, optimizer and `fit` arguments."""

    def __init__(
        self, build: BuildFunction, fit_options: Options, option_names: Iterable[str]
    ) -> None:
        """Route each of `option_names`, the keys of every configuration, to `build` or `fit`."""
        if isinstance(build, Module) or not callable(build):
            raise TypeError(
                "build must be a function that returns a new (model, optimizer) on each call, "
                f"got {type(build).__name__}"
            )
        _check_shared_options(fit_options)
        self._build, self._fit_options = build, fit_options
        self._versions: WeakKeyDictionary[Storage, int] = WeakKeyDictionary()

        signature, option_names = inspect.signature(build), list(option_names)
        self._injected_names = [
            name for name in _INJECTED_ARGUMENTS if name in signature.parameters
        ]
        fit_parameter_names = _SWEEPABLE_OPTIONS - (
            signature.parameters.keys() - _INJECTED_ARGUMENTS
        )
        self.fit_option_names = [name for name in option_names if name in fit_parameter_names]
        self._build_option_names = [
            name for name in option_names if name not in fit_parameter_names
        ]
        for name in self.fit_option_names:
            if name in fit_options:
                raise ValueError(
                    f"{name} is both in the grid and a keyword argument; remove one of them"
                )
        try:
            signature.bind(**dict.fromkeys([*self._injected_names, *self._build_option_names]))
        except TypeError as error:
            raise TypeError(
                f"cannot call build{signature} with the options {option_names}: {error}. Each "
                "option must be a parameter of build, or one of these parameters of fit: "
                f"{', '.join(sorted(_SWEEPABLE_OPTIONS))}"
            ) from None

    def __call__(self, options: Options, row_count: int) -> BuildResult:
        """Call `build` for a trial that trains on `row_count` rows."""
        fit_options = {
            **self._fit_options,
            **{name: options[name] for name in self.fit_option_names},
        }
        batch_size = validate_positive_int(
            "batch_size", _get_or_default(fit_options.get("batch_size"), TRAINING_BATCH_SIZE)
        )
        schedule_arguments = {
            "epochs": validate_positive_int(
                "epochs", fit_options.get("epochs", FIT_DEFAULTS["epochs"])
            ),
            "batch_size": batch_size,
            "steps_per_epoch": count_batches(row_count, batch_size, drop_last=False),
        }
        arguments = {name: schedule_arguments[name] for name in self._injected_names}
        arguments |= {name: options[name] for name in self._build_option_names}
        model, optimizer, trial_fit_options = _unpack_build_result(self._build(**arguments))
        for name in trial_fit_options:
            if name in fit_options:
                raise ValueError(
                    f"{name} is given twice: build returns it, and it is in the grid or a "
                    "keyword argument; remove one of them"
                )
        self._require_unshared_state(model, optimizer)
        return BuildResult(model, optimizer, fit_options | trial_fit_options)

    def _require_unshared_state(self, model: Module, optimizer: Optimizer) -> None:
        """Raise unless every tensor shared with an earlier trial is frozen and unmodified."""
        optimized_tensors = [
            tensor for group in optimizer.param_groups for tensor in group["params"]
        ]
        tensors = [*model.parameters(), *model.buffers(), *optimized_tensors]
        for tensor in tensors:
            version = self._versions.get(tensor._storage)
            if version is not None and (tensor.requires_grad or version != tensor._storage.version):
                raise SharedModelError(
                    "build returned the same model or optimizer twice, or shares a tensor that "
                    "training updates, so trials would not be independent; create both inside "
                    "build, and use copy.deepcopy(model) to start from existing weights"
                )
        self._versions.update((tensor._storage, tensor._storage.version) for tensor in tensors)


def _get_or_default(value: Any, default: Any) -> Any:
    return default if value is None else value


def _check_shared_options(fit_options: Options) -> None:
    for name in fit_options:
        if name not in FIT_DEFAULTS:
            raise TypeError(
                f"unexpected keyword argument {name!r}, which is not a parameter of fit; "
                "pass arguments for build in grid"
            )
    if fit_options.get("scheduler") is not None:
        raise ValueError(
            "scheduler cannot be shared between trials, because it is bound to one optimizer; "
            "have build return (model, optimizer, scheduler)"
        )
    if (checkpoint := fit_options.get("checkpoint")) is not None:
        raise ValueError(
            f"checkpoint={checkpoint!r} is not supported, because each trial would resume from "
            "the previous trial's state; remove checkpoint"
        )


def _unpack_build_result(result: Any) -> tuple[Module, Optimizer, dict[str, Any]]:
    items = result if isinstance(result, tuple | list) else [result]
    expected_types = (Module, Optimizer, LRScheduler | Mapping)
    if len(items) not in (2, 3) or not all(map(isinstance, items, expected_types)):
        raise TypeError(
            "build must return (model, optimizer), optionally with a scheduler or a dict of fit "
            f"arguments; got ({', '.join(type(item).__name__ for item in items)})"
        )
    model, optimizer = items[:2]
    extra = items[2] if len(items) == 3 else {}
    trial_fit_options = {"scheduler": extra} if isinstance(extra, LRScheduler) else dict(extra)
    for name in trial_fit_options:
        if name not in _PER_TRIAL_OPTIONS:
            raise ValueError(
                f"build cannot set {name!r}; the per-trial fit arguments are "
                f"{', '.join(sorted(_PER_TRIAL_OPTIONS))}"
            )
    return model, optimizer, trial_fit_options
