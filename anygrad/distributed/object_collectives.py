"""Collectives on Python objects. As in PyTorch they use pickle, so all ranks must be trusted."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from anygrad.backend import DeviceLike
from anygrad.core.context import abort_trace
from anygrad.distributed.process_group import ProcessGroup, resolve_group

__all__ = ["all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"]


def _begin_collective(group: ProcessGroup, call: str) -> Any:
    """Check that `call` matches on all ranks, and return the MPI communicator.

    Pickle before calling this: afterwards, the other ranks wait with no timeout.
    """
    abort_trace("sends Python objects to other ranks")
    group.get_communicator().check_collective_matches(call)
    return group.get_communicator().communicator


def _check_length(name: str, items: Sequence[Any] | None, group: ProcessGroup) -> None:
    if len(items or ()) != group.size():
        raise ValueError(
            f"{name} must have one item for each of {group.size()} ranks, got {len(items or ())}"
        )


def all_gather_values(obj: Any, group: ProcessGroup, call: str) -> list[Any]:
    pickled = pickle.dumps(obj)
    return [pickle.loads(payload) for payload in _begin_collective(group, call).allgather(pickled)]


def broadcast_from_rank_zero(obj: Any, group: ProcessGroup, call: str) -> Any:
    pickled = None if group.rank() else pickle.dumps(obj)
    received = _begin_collective(group, call).bcast(pickled)
    return pickle.loads(received) if group.rank() else obj


def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroup | None = None) -> None:
    """Store every rank's `obj` in `object_list` on every rank.

    Args:
        object_list: The output, with one item per rank.
        obj: This rank's picklable object.
        group: The process group. Defaults to all ranks.

    Raises:
        ValueError: If the length of `object_list` is not the group size.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    if (group := resolve_group(group)).rank() >= 0:
        _check_length("object_list", object_list, group)
        object_list[:] = all_gather_values(obj, group, "all_gather_object")


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int = 0,
    group: ProcessGroup | None = None,
) -> None:
    """Store every rank's `obj` in `object_gather_list` on rank `dst`.

    Args:
        obj: This rank's picklable object.
        object_gather_list: The output on rank `dst`, with one item per rank; None elsewhere.
        dst: The global rank that receives.
        group: The process group. Defaults to all ranks.

    Raises:
        ValueError: If `object_gather_list` has the wrong length, or is passed on another rank.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    if (group := resolve_group(group)).rank() < 0:
        return
    if (root := group.get_group_rank(dst)) == group.rank():
        _check_length("object_gather_list", object_gather_list, group)
    elif object_gather_list:
        raise ValueError(f"object_gather_list must be None on every rank except dst={dst}")
    pickled = pickle.dumps(obj)
    received = _begin_collective(group, f"gather_object to rank {dst}").gather(pickled, root)
    if object_gather_list:
        object_gather_list[:] = map(pickle.loads, received)


def broadcast_object_list(
    object_list: list[Any],
    src: int = 0,
    group: ProcessGroup | None = None,
    device: DeviceLike = None,
) -> None:
    """Copy the items of `object_list` from rank `src` to every other rank.

    Args:
        object_list: Picklable inputs on rank `src`, and an output of equal length elsewhere.
        src: The global rank that sends.
        group: The process group. Defaults to all ranks.
        device: Ignored: objects are always sent through host memory.

    Raises:
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    if (group := resolve_group(group)).rank() < 0:
        return
    is_root = (root := group.get_group_rank(src)) == group.rank()
    pickled = pickle.dumps(object_list) if is_root else None
    call = f"broadcast_object_list of {len(object_list)} from rank {src}"
    received = _begin_collective(group, call).bcast(pickled, root)
    if not is_root:
        object_list[:] = pickle.loads(received)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int = 0,
    group: ProcessGroup | None = None,
) -> None:
    """Send item `i` of the input list on rank `src` to group rank `i`.

    Args:
        scatter_object_output_list: A non-empty list, whose first item receives the object.
        scatter_object_input_list: One picklable object per rank. Read only on rank `src`.
        src: The global rank that sends.
        group: The process group. Defaults to all ranks.

    Raises:
        ValueError: If either list has the wrong length.
        DistError: If the ranks make different calls, a rank exits, or the wait times out.
    """
    if (group := resolve_group(group)).rank() < 0:
        return
    if not scatter_object_output_list:
        raise ValueError("scatter_object_output_list is empty; pass a one-item list such as [None]")
    pickled = None
    if (root := group.get_group_rank(src)) == group.rank():
        _check_length("scatter_object_input_list", scatter_object_input_list, group)
        pickled = [pickle.dumps(item) for item in scatter_object_input_list or ()]
    received = _begin_collective(group, f"scatter_object_list from rank {src}").scatter(
        pickled, root
    )
    scatter_object_output_list[0] = pickle.loads(received)
