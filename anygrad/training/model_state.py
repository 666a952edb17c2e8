"""Copies and restores the tensors that training modifies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.nn import Module
from anygrad.optim import Optimizer


class ModelState:
    """A model's parameters and buffers, and any other parameters that its optimizer has."""

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer

    def get_named_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by name. They are not cached, since a module may rebind a buffer."""
        model_tensors = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        model_tensor_set = set(model_tensors.values())
        extra_parameters = (
            p for p in get_optimizer_parameters(self._optimizer) if p not in model_tensor_set
        )
        return model_tensors | {
            f"(optimizer).{i}": parameter for i, parameter in enumerate(extra_parameters)
        }

    def make_tensor_getters(self, names: Iterable[str]) -> list[Callable[[], Tensor]]:
        """Return, for each name, a function that returns the tensor currently bound to it."""
        tensors = self.get_named_tensors()
        buffers = {name: name.rpartition(".") for name, _ in self._model.named_buffers()}

        def make_getter(name: str) -> Callable[[], Tensor]:
            if name not in buffers:
                tensor = tensors[name]
                return lambda: tensor
            module, attribute = self._model.get_submodule(buffers[name][0]), buffers[name][2]
            return partial(getattr, module, attribute)

        return list(map(make_getter, names))

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self.get_named_tensors().items()}

    def clone_tensors(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    @no_grad()
    def assign_tensors(self, values: Mapping[str, Tensor]) -> None:
        """Copy `values` in place, so that compiled steps read them."""
        tensors = self.get_named_tensors()
        for name, value in values.items():
            tensors[name].copy_(value.to(tensors[name].backend))

    load_state_dict = assign_tensors


def get_optimizer_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
