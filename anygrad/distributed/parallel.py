"""Data-parallel training with gradient averaging after the backward pass."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from anygrad import ops
from anygrad.backend import Backend, DeviceLike, dtypes, resolve_backend
from anygrad.core import pytree
from anygrad.core.context import abort_trace, context
from anygrad.core.grad_mode import no_grad
from anygrad.core.hooks import register_post_backward_callback
from anygrad.core.rank_state import rank_state
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor
from anygrad.distributed.buckets import (
    BucketEntry,
    assign_buckets,
    get_memory_order,
    pack_bucket,
    unpack_bucket,
)
from anygrad.distributed.functional_collectives import all_reduce_sum, format_tensor_spec
from anygrad.distributed.model_sync import broadcast_tensors, check_replicas
from anygrad.distributed.object_collectives import broadcast_from_rank_zero
from anygrad.distributed.process_group import ProcessGroup, resolve_group
from anygrad.distributed.unused_parameters import find_used_parameters
from anygrad.nn.modules.module import Module
from anygrad.ops.mutation import convert_like
from anygrad.ops.random import use_rank_local_rng

DEFAULT_BUCKET_BYTES = 25 * 2**20
_INIT_CALL = "initialize DistributedDataParallel"

_wrappers: WeakSet[DistributedDataParallel] = WeakSet()


class DistributedDataParallel(Module):
    """Replicates `module` on each rank. `backward()` stores the mean over ranks in `.grad`.

    Random numbers generated in `forward` differ between ranks. A parameter that no rank used keeps
    `grad=None`.

    Args:
        module: The model. Its layers and tensor shapes must be equal on all ranks.
        device_ids: If given, the module's device, to which `forward` moves its inputs.
        output_device: If given, it must be the module's device.
        broadcast_buffers: Whether to broadcast rank 0's buffers with each gradient averaging.
        init_sync: Whether to broadcast rank 0's parameters and buffers on construction.
        process_group: The process group. Defaults to all ranks.
        bucket_cap_mb: The maximum size of a gradient bucket, in MiB. Defaults to 25.
        find_unused_parameters: Tells `compile` that the used parameters can vary between steps.
        gradient_as_bucket_view: Ignored.
        static_graph: Declares that the used parameters are constant, overriding
            `find_unused_parameters`.

    Raises:
        TypeError: If `module` is not a `Module`.
        ValueError: If `bucket_cap_mb` is not positive, or a device differs from the module's.
        RuntimeError: If `module` has no trainable parameter.
        DistError: If the modules differ between ranks.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        *,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
        if bucket_cap_mb is not None and not bucket_cap_mb > 0:
            raise ValueError(f"bucket_cap_mb must be positive, got {bucket_cap_mb}")
        self.module, self.process_group = module, resolve_group(process_group)
        self.broadcast_buffers, self.require_backward_grad_sync = broadcast_buffers, True
        self.bucket_bytes = bucket_cap_mb * 2**20 if bucket_cap_mb else DEFAULT_BUCKET_BYTES
        self._has_dynamic_usage = find_unused_parameters and not static_graph
        self._last_forward_state = TrackedDict(should_sync=0)  # Also updated by compiled calls.
        check_replicas(module, self.process_group, _INIT_CALL)
        named_parameters = dict(module.named_parameters())
        if not any(parameter.requires_grad for parameter in named_parameters.values()):
            raise RuntimeError(
                "module has no parameter with requires_grad=True; "
                "use it without DistributedDataParallel"
            )
        self._input_device = _resolve_input_device(
            list(named_parameters.values()), device_ids, output_device
        )
        # All ranks pack in rank 0's dimension order, even if their own strides differ.
        orders = [get_memory_order(parameter) for parameter in named_parameters.values()]
        orders = broadcast_from_rank_zero(orders, self.process_group, _INIT_CALL)
        self._names = tuple(named_parameters)
        self._entries = tuple(map(BucketEntry, named_parameters.values(), orders))
        self._has_buffers = any(True for _ in module.buffers())
        if init_sync:
            state = [*self._entries, *self._get_broadcast_buffers()]
            broadcast_tensors(state, self.process_group, self.bucket_bytes)
        # Garbage collection timing differs between ranks, so disable earlier wrappers of these
        # parameters until their next forward call.
        for wrapper in find_ddp_wrappers(module):
            wrapper._last_forward_state["should_sync"] = 0
        self._register_backward_callback()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register_backward_callback()

    def _register_backward_callback(self) -> None:
        _wrappers.add(self)
        register_post_backward_callback(self._on_backward_end)

    def _get_attributes(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(self).items() if name != "_entries"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call `module` with a rank-local random stream.

        Args:
            *args: The positional arguments of `module`.
            **kwargs: The keyword arguments of `module`.

        Returns:
            The output of `module`.
        """
        if context.grad_enabled:
            self._last_forward_state["should_sync"] = int(self.require_backward_grad_sync)
        if (device := self._input_device) is not None:
            args, kwargs = pytree.tree_map(
                lambda x: x.to(device) if isinstance(x, Tensor) else x, (args, kwargs)
            )
        with use_rank_local_rng():
            return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Return a context manager that disables gradient averaging.

        Gradients accumulate on each rank, and the first `backward()` after the block averages them.
        """
        previous_value, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = previous_value

    def _on_backward_end(self, reached_leaves: Container[Any]) -> None:
        should_sync = self.require_backward_grad_sync and self._last_forward_state["should_sync"]
        is_distributed = rank_state["world_size"] > 1
        if (
            should_sync
            and is_distributed
            and any(parameter in reached_leaves for parameter in self.module.parameters())
        ):
            self.average_gradients()

    @no_grad()
    def average_gradients(self, weight: float | Tensor | None = None) -> None:
        """Average the gradients accumulated under `no_sync`, and broadcast the buffers.

        Args:
            weight: This rank's weight; equal by default. With each rank's row count, the result is
                the gradient of the mean loss over all rows. A rank with no rows passes 0, and
                needs no forward or backward pass.

        Raises:
            RuntimeError: If a parameter that was added after wrapping has a gradient.
            DistError: If the ranks make different calls, a rank exits, or the wait times out.
        """
        group = self.process_group
        if group.size() == 1:
            return
        normalized_weight = None if weight is None else self._normalize_weight(weight)

        def scale_gradient(grad: Tensor) -> Tensor:
            if normalized_weight is None:
                return grad * (1 / group.size())
            factor = convert_like(normalized_weight, grad)
            return (grad * factor).where(factor != 0, 0)  # The mean of an empty batch is NaN.

        for bucket in assign_buckets(self._collect_gradients(), self.bucket_bytes):
            flat = pack_bucket(bucket, scale_gradient)
            unpack_bucket(
                all_reduce_sum(flat, group, f"average gradients, {format_tensor_spec(flat)}"),
                bucket,
            )
        broadcast_tensors(self._get_broadcast_buffers(), group, self.bucket_bytes)

    def _normalize_weight(self, weight: float | Tensor) -> Tensor:
        """Return `weight` divided by its sum over the ranks, or 0 if that sum is 0."""
        reference = ops.zeros((), dtype=dtypes.float64, device=self._entries[0].tensor.backend)
        local_weight = convert_like(weight, reference).reshape(())
        total = all_reduce_sum(local_weight, self.process_group, "all_reduce the gradient weights")
        return (local_weight / total).where(total != 0, 0)

    def _collect_gradients(self) -> list[BucketEntry]:
        """Return the gradients that exist on any rank, creating zeros for those missing here."""
        wrapped_parameters = {parameter for parameter, _ in self._entries}
        for name, candidate in self.module.named_parameters():
            if candidate not in wrapped_parameters and candidate.grad is not None:
                raise RuntimeError(
                    f"parameter {name} was added after wrapping, so its gradient is not "
                    "synchronized; wrap the module in DistributedDataParallel again"
                )
        trainable_entries = {
            name: entry
            for name, entry in zip(self._names, self._entries, strict=True)
            if entry.tensor.requires_grad
        }
        locally_used = [parameter.grad is not None for parameter, _ in trainable_entries.values()]
        # A compiled call cannot adapt if other ranks' usage changes. `fullgraph` implies that the
        # usage is static.
        is_fullgraph = getattr(context.tracer, "_fullgraph", False)
        if self._has_dynamic_usage and not all(locally_used) and not is_fullgraph:
            abort_trace("leaves a parameter unused; pass static_graph=True if it always does")
        frozen_names = [name for name in self._names if name not in trainable_entries]
        call = f"average the gradients of {self.module.__class__.__name__}"
        if frozen_names:
            call += f", with {frozen_names} frozen"
        backend = self._entries[0].tensor.backend
        globally_used = find_used_parameters(
            list(trainable_entries), locally_used, self.process_group, call, backend
        )
        gradients = []
        for (parameter, order), is_used in zip(
            trainable_entries.values(), globally_used, strict=True
        ):
            if is_used and parameter.grad is None:
                parameter.grad = ops.zeros_like(parameter)
            if parameter.grad is not None:
                gradients.append(BucketEntry(parameter.grad, order))
        return gradients

    def _get_broadcast_buffers(self) -> list[BucketEntry]:
        if not (self.broadcast_buffers and self._has_buffers):
            return []
        return [BucketEntry(buffer, tuple(range(buffer.ndim))) for buffer in self.module.buffers()]


def find_ddp_wrappers(module: Module) -> list[DistributedDataParallel]:
    """Return the wrappers that contain any parameter of `module`."""
    parameters = set(module.parameters())
    return [wrapper for wrapper in _wrappers if not parameters.isdisjoint(wrapper.parameters())]


def _resolve_input_device(
    parameters: Sequence[Tensor], device_ids: Sequence[DeviceLike] | None, output_device: DeviceLike
) -> Backend | None:
    """Return the backend that inputs are moved to, or None without `device_ids`."""
    requested = {
        resolve_backend(device)
        for device in [*(device_ids or ()), output_device]
        if device is not None
    }
    actual = {parameter.backend for parameter in parameters}
    if requested and len(requested | actual) > 1:
        raise ValueError(
            f"device_ids and output_device must match the module's device {parameters[0].device}, "
            f"got device_ids={device_ids} and output_device={output_device}; remove both arguments"
        )
    return requested.pop() if device_ids else None
