"""`ema`: an exponential moving average of the weights, updated in the training step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from anygrad.core.grad_mode import no_grad
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.ops.convert import is_number, upcast_half
from anygrad.optim.swa_utils import lerp_average
from anygrad.training.model_state import ModelState


class WeightEma:
    """The exponential moving average of the weights after each step.

    It is bias-corrected as in Adam, so the initial weights do not contribute.
    """

    def __init__(self, model_state: ModelState, decay: float) -> None:
        if not is_number(decay) or not 0 < decay < 1:
            raise ValueError(f"ema must be a decay between 0 and 1, such as 0.99, got {decay!r}")
        self._model_state, self._scalars = model_state, TrackedDict(decay=float(decay), steps=0)
        self._averages = {
            name: upcast_half(tensor).clone()
            for name, tensor in model_state.state_dict().items()
            if tensor.is_floating_point()
        }
        self._tensor_getters = model_state.make_tensor_getters(self._averages)

    @no_grad()
    def update_averages(self) -> None:
        decay = self._scalars["decay"]
        self._scalars["steps"] = step_count = self._scalars["steps"] + 1
        lerp_weight = (1 - decay) / (1 - decay**step_count)
        for average, get_tensor in zip(self._averages.values(), self._tensor_getters, strict=True):
            average.copy_(lerp_average(average, upcast_half(get_tensor()), lerp_weight))

    def copy_to_model(self) -> None:
        self._model_state.assign_tensors(self._averages)

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        trained_weights = self._model_state.clone_tensors()
        try:
            self.copy_to_model()
            yield
        finally:
            self._model_state.assign_tensors(trained_weights)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._scalars["steps"], "weights": self._averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scalars["steps"] = state["steps"]
        for name, average in self._averages.items():
            average.copy_(state["weights"][name].to(average.backend))
