"""Switches modules between training and evaluation, and keeps the modes that the user has set."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from anygrad.nn import Module
from anygrad.training.references import find_referenced

Modes: TypeAlias = list[tuple[Module, bool]]
"""Each module's `training` flag. A parent comes before its children."""


def find_root_modules(model: Module, functions: Iterable[Any]) -> list[Module]:
    """Return `model`, and the other modules that a loss or a metric in `functions` is or calls."""
    model_module_ids = set(map(id, model.modules()))
    return [
        model,
        *(x for x in find_referenced(functions, Module) if id(x) not in model_module_ids),
    ]


def get_modes(roots: Iterable[Module]) -> Modes:
    return [(module, module.training) for root in roots for module in root.modules()]


def set_modes(modes: Modes) -> None:
    for module, is_training in modes:
        if module.training != is_training:
            module.train(is_training)  # A module may override `train`.


@contextmanager
def use_eval_mode(roots: Sequence[Module], modules: Iterable[Module] = ()) -> Iterator[None]:
    """`modules` lists all the modules of `roots`, if the caller has them already."""
    modes = [(module, module.training) for module in modules] or get_modes(roots)
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        set_modes(modes)


class TrainingModes:
    """The modes of a run. `roots` is the model, and then the modules of its loss and metrics.

    A model in `eval()` is put in training mode. In a model that is in training mode, a submodule
    in `eval()` stays so. A callback's change to a submodule persists after the run.
    """

    def __init__(self, roots: list[Module]) -> None:
        self._roots, self._model = roots, roots[0]
        self._callback_changes: dict[str, bool] = {}
        self.modules = [module for module, _ in get_modes(roots)]

    @contextmanager
    def use_training_mode(self) -> Iterator[None]:
        initial_modes, was_training = get_modes(self._roots), self._model.training
        try:
            self._model.train()  # An override of `train` may put more submodules in eval().
            if was_training:
                set_modes([(module, mode and module.training) for module, mode in initial_modes])
            yield
        finally:
            set_modes(initial_modes)
            if was_training:
                self._apply_callback_changes()

    def use_eval_mode(self) -> AbstractContextManager[None]:
        return use_eval_mode(self._roots, self.modules)

    @contextmanager
    def track_callbacks(self) -> Iterator[None]:
        """Record the modes that callbacks set. `model.eval()` lasts only until they return."""
        previous_modes = [(module, module.training) for module in self.modules]
        yield
        if not self._model.training:
            set_modes(previous_modes)
        elif changed_ids := {
            id(module) for module, mode in previous_modes if module.training != mode
        }:
            named_modules = self._model.named_modules()
            self._callback_changes |= {
                n: m.training for n, m in named_modules if id(m) in changed_ids
            }
        self.modules = [module for module, _ in get_modes(self._roots)]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._callback_changes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._callback_changes = dict(state)
        self._apply_callback_changes()

    def _apply_callback_changes(self) -> None:
        if changes := self._callback_changes:
            set_modes([(m, changes.get(n, m.training)) for n, m in self._model.named_modules()])
