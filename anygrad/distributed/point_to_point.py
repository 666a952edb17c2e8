"""Point-to-point tensor transfers. They always go through host memory."""

from __future__ import annotations

from dataclasses import dataclass, field

from anygrad.backend import Array, Backend
from anygrad.core.context import abort_trace, disable_tracing
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.distributed.errors import DistError
from anygrad.distributed.process_group import ProcessGroup, resolve_group
from anygrad.ops.collective import run_collective

__all__ = ["send", "recv"]


@dataclass
class _SendOp:
    group: ProcessGroup
    backend: Backend
    peer: int
    tag: int

    def __call__(self, array: Array) -> None:
        with disable_tracing():
            self.group.get_communicator().send_message(
                self.backend.to_host(array), self.peer, self.tag
            )


@dataclass
class _ReceiveOp:
    group: ProcessGroup
    backend: Backend
    peer: int | None
    tag: int
    sender: int = field(default=-1, repr=False, compare=False)

    def __call__(self, array: Array) -> None:
        with disable_tracing():
            values, sender_index = self.group.get_communicator().receive_message(
                self.peer, self.tag
            )
        backend, self.sender = self.backend, self.group.ranks[sender_index]
        dtype = backend.dtypes_by_native[array.dtype].name
        if (values.dtype.name, values.shape) != (dtype, array.shape):
            raise DistError(
                f"rank {self.sender} sent {values.dtype.name}{list(values.shape)}, "
                f"but the tensor passed to recv is {dtype}{list(array.shape)}"
            )
        backend.call(backend.set_item, array, ..., backend.from_host(values))


def _resolve_peer(
    function_name: str, tensor: Tensor, rank: int | None, group: ProcessGroup
) -> int | None:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{function_name}: tensor must be a Tensor, got {Tensor._format_spec(tensor)}"
        )
    peer = None if rank is None else group.get_group_rank(rank)
    if peer == group.rank() or group.size() == 1:
        raise ValueError(
            f"{function_name} requires a peer other than the calling rank, got rank {rank} "
            f"in a group with ranks {group.ranks}"
        )
    return peer


def send(tensor: Tensor, dst: int, group: ProcessGroup | None = None, tag: int = 0) -> None:
    """Send `tensor` to rank `dst`. This may block until that rank calls `recv`.

    Args:
        tensor: The tensor to send.
        dst: The global rank that receives.
        group: The process group. Defaults to all ranks.
        tag: The tag that the matching `recv` passes.

    Raises:
        ValueError: If `dst` is the calling rank, or is not in `group`.
        DistError: If rank `dst` exits, or the wait times out.
    """
    if (group := resolve_group(group)).rank() >= 0:
        _resolve_peer("send", tensor, dst, group)
        run_collective(tensor, _SendOp(group, tensor.backend, group.get_group_rank(dst), tag))


@no_grad()
def recv(
    tensor: Tensor, src: int | None = None, group: ProcessGroup | None = None, tag: int = 0
) -> int:
    """Receive a tensor from another rank into `tensor`.

    Args:
        tensor: The output, with the shape and dtype of the sent tensor.
        src: The global rank that sends, or None for any rank.
        group: The process group. Defaults to all ranks.
        tag: The tag that the matching `send` passes.

    Returns:
        The sender's global rank, or -1 if this rank is not in `group`.

    Raises:
        ValueError: If `src` is the calling rank, or is not in `group`.
        DistError: If the shape or dtype differs, the sender exits, or the wait times out.
    """
    if (group := resolve_group(group)).rank() < 0:
        return -1
    if (peer := _resolve_peer("recv", tensor, src, group)) is None:
        abort_trace("calls recv with src=None; pass a rank as src")
    op = _ReceiveOp(group, tensor.backend, peer, tag)
    tensor.copy_(run_collective(tensor, op))
    return op.sender
