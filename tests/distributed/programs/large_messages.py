"""Transfers between two ranks whose sizes or offsets overflow a 32-bit integer."""

import numpy as np
from check_runner import run_checks

import anygrad
from anygrad import distributed as dist
from anygrad.backend.collectives import RankRanges

SIZE = 2**31 + 8
INDICES = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, SIZE - 1]
VALUES = [1, 2, 3, 4, 5, 6]


def make_array(is_filled, byte_count=SIZE):
    array = np.zeros(byte_count, np.uint8)
    array[INDICES] = VALUES if is_filled else 0
    return array


def get_collectives():
    return dist.group.WORLD.get_communicator().get_collectives(anygrad.zeros(1).backend)


def check_broadcast_over_2_gib(rank, world_size):
    dist.broadcast(anygrad.from_numpy(array := make_array(rank == 0)), 0)
    assert array[INDICES].tolist() == VALUES


def check_send_over_2_gib(rank, world_size):
    (dist.recv if rank else dist.send)(anygrad.from_numpy(array := make_array(rank == 0)), 1 - rank)
    assert array[INDICES].tolist() == VALUES


def check_sum_over_2_gib(rank, world_size):
    get_collectives().sum((array := make_array(True)).view(np.int32))
    assert array[INDICES].tolist() == [2 * value for value in VALUES]


def check_all_to_all_over_2_gib(rank, world_size):
    """Rank 0 sends `SIZE` bytes, and rank 1 receives its own byte after them."""
    array = make_array(rank == 0, SIZE + 2)
    if rank == 0:
        get_collectives().all_to_all(
            array, SIZE, RankRanges((0, SIZE), (0, 0)), RankRanges((0, 0), (0, 0))
        )
    else:
        array[0] = 9
        get_collectives().all_to_all(
            array, 1, RankRanges((0, 1), (0, 0)), RankRanges((SIZE, 1), (0, SIZE))
        )
        assert array[1:][INDICES].tolist() == VALUES and array[-1] == 9


def check_broadcast_object_list(rank, world_size):
    dist.broadcast_object_list(objects := [None if rank else make_array(True)])
    assert objects[0][INDICES].tolist() == VALUES


def check_gather_object(rank, world_size):
    objects = None if rank else [None, None]
    dist.gather_object(make_array(True) if rank else None, objects)
    assert rank or objects[1][INDICES].tolist() == VALUES


run_checks(globals())
