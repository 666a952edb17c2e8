"""Hooks around the epochs of a run: checkpointing, and synchronization between ranks."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anygrad.distributed.buckets import BucketEntry
from anygrad.distributed.coordinator import GroupCoordinator
from anygrad.distributed.model_sync import broadcast_tensors, check_replicas
from anygrad.serialization import load, save
from anygrad.training.checkpoint import Checkpoint
from anygrad.training.data.sharding import broadcast_rng_state
from anygrad.training.distributed_config import DistributedConfig
from anygrad.training.run_fingerprint import describe_contents, describe_inputs, describe_objects
from anygrad.training.trainer import Trainer

_INITIAL_BROADCAST_KEYS = ("optimizer", "weights", "scheduler", "ema")


@dataclass
class SingleProcessStrategy:
    """The hooks of a single-process run, which only load and save `checkpoint`."""

    checkpoint: Checkpoint | None

    def on_fit_start(self, epochs: int) -> None:
        if self.checkpoint is not None:
            self.checkpoint.resume_training(epochs)

    def on_train_steps_end(self) -> None:
        """Run after the training steps of an epoch, before validation."""

    def all_reduce_flag(self, flag: bool) -> bool:
        """Return whether `flag` is true on every rank."""
        return flag

    def on_epoch_end(self) -> None:
        if self.checkpoint is not None:
            self.checkpoint.save_state()

    def on_fit_end(self) -> None:
        """Run after the last epoch."""

    def on_abort(self, cause: BaseException) -> None:
        """Run instead of `on_fit_end`, after Ctrl-C or a non-finite loss."""


@dataclass
class DistributedStrategy(SingleProcessStrategy):
    """The hooks of one rank of a distributed run. Only rank 0 has a `checkpoint`."""

    trainer: Trainer
    config: DistributedConfig
    settings: Mapping[str, Any]

    @property
    def _coordinator(self) -> GroupCoordinator:
        return self.config.coordinator

    def on_fit_start(self, epochs: int) -> None:
        trainer, call = self.trainer, "start fit"
        check_replicas(trainer.model, self._coordinator.group, call)
        self._coordinator.require_same_values(
            describe_inputs(trainer, {**self.settings, "epochs": epochs})
            | describe_contents(trainer, read_iterable=False)  # `BatchSharder` compares those.
            | describe_objects(trainer, for_ranks=True),
            "every rank must pass the same data and options to fit, which shards each batch",
            call,
        )
        if self._coordinator.run_on_rank_zero(lambda: self._try_resume_checkpoint(epochs), call):
            callback_types = self._coordinator.run_on_rank_zero(self._get_callback_types, call)
            if state := self._broadcast_state():
                trainer.load_state_dict(state | self._match_callback_states(state, callback_types))
        elif state := self._broadcast_state():
            for name, component in self._get_initial_components().items():
                component.load_state_dict(state[name])

    def _get_callback_types(self) -> dict[str, str]:
        callbacks = self.trainer.get_stateful_callbacks()
        return {name: type(callback).__qualname__ for name, callback in callbacks.items()}

    def _match_callback_states(self, state: Any, saved_types: dict[str, str]) -> dict[str, Any]:
        """Map each callback to the state of rank 0's callback of the same type, if there is one."""
        states = {
            name: callback.state_dict()
            for name, callback in self.trainer.get_stateful_callbacks().items()
        }
        for name, callback_type in self._get_callback_types().items():
            if matching_name := next(
                (key for key in saved_types if saved_types[key] == callback_type), None
            ):
                states[name] = state[matching_name]
                del saved_types[matching_name]
        return states

    def _get_initial_components(self) -> dict[str, Any]:
        components = self.trainer.get_stateful_components()
        return {name: components[name] for name in _INITIAL_BROADCAST_KEYS if name in components}

    def _try_resume_checkpoint(self, epochs: int) -> bool:
        super().on_fit_start(epochs)
        return bool(self.trainer.history.epochs)

    def _broadcast_state(self) -> Any:
        """Return the training state of rank 0; on rank 0 itself, return None."""

        def serialize_state() -> bytes:
            if self.trainer.history.epochs:
                state = self.trainer.state_dict()
            else:
                state = {
                    name: component.state_dict()
                    for name, component in self._get_initial_components().items()
                }
            save(state, stream := io.BytesIO())
            return stream.getvalue()

        content = self._coordinator.run_on_rank_zero(
            serialize_state, "broadcast the training state"
        )
        return load(io.BytesIO(content), "cpu") if self._coordinator.rank else None

    def on_train_steps_end(self) -> None:
        """Broadcast the buffers of rank 0, since running statistics depend on each rank's shard."""
        if not self.config.broadcast_buffers:
            return
        buffers = dict(self.trainer.model.named_buffers())
        averages = self.trainer.ema.state_dict()["weights"] if self.trainer.ema else {}
        tensors = [*buffers.values(), *(averages[name] for name in buffers if name in averages)]
        entries = [BucketEntry(tensor, tuple(range(tensor.ndim))) for tensor in tensors]
        broadcast_tensors(entries, self._coordinator.group, self.config.bucket_bytes)

    def all_reduce_flag(self, flag: bool) -> bool:
        return all(
            self._coordinator.all_gather_object(flag, "check the weights after an epoch of fit")
        )

    def on_epoch_end(self) -> None:
        trainer, call = self.trainer, "end an epoch of fit"
        stop_flags, callback_flags = zip(
            *self._coordinator.all_gather_object(
                (trainer.has_stopped, bool(trainer.callbacks)), call
            ),
            strict=True,
        )
        trainer.has_stopped = any(stop_flags)
        if any(callback_flags):
            learning_rates = str([float(group["lr"]) for group in trainer.optimizer.param_groups])
            self._coordinator.require_same_values(
                describe_objects(trainer) | {"the list of learning rates": learning_rates},
                "a callback that changes the model or the optimizer must do so on every rank",
                call,
            )
        super().on_epoch_end()

    def on_fit_end(self) -> None:
        """Broadcast the RNG state. This also propagates Ctrl-C, and waits for the last save."""
        broadcast_rng_state(self._coordinator, self.trainer.training_runner.batch_source.loader)

    def on_abort(self, cause: BaseException) -> None:
        if isinstance(cause, KeyboardInterrupt):
            self._coordinator.propagate_interrupt(cause)
        self.on_train_steps_end()
        self.on_fit_end()
