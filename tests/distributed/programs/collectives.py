import functools
import os
from importlib.util import find_spec

import numpy as np
from check_runner import assert_raises, run_checks

import anygrad
from anygrad import distributed as dist
from anygrad.distributed import DistError, ReduceOp

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
if anygrad.get_backend() != "strict":
    DTYPES += ["float16", "bfloat16"] if find_spec("ml_dtypes") else ["float16"]
REDUCERS = {
    ReduceOp.SUM: np.add, ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum, ReduceOp.MAX: np.maximum,
    ReduceOp.BAND: np.bitwise_and, ReduceOp.BOR: np.bitwise_or, ReduceOp.BXOR: np.bitwise_xor,
}  # fmt: skip


def make_rank_tensor(rank, dtype="float32"):
    """Return a non-contiguous tensor of small integers that differ between ranks."""
    values = np.random.default_rng(rank).integers(0, 2 if dtype == "bool" else 5, (3, 4))
    return anygrad.tensor(values).to(getattr(anygrad, dtype))[:, ::2].T


def check_rank_queries(rank, world_size):
    assert dist.is_initialized() and dist.is_available() and dist.get_backend() == "mpi"
    assert dist.get_node_local_rank() == int(os.environ["LOCAL_RANK"]) == rank
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(world_size))
    with assert_raises(ValueError, "already"):
        dist.init_process_group()


def check_reductions_match_numpy(rank, world_size):
    for dtype in DTYPES:
        reference_dtype = "bool" if dtype == "bool" else "int64"
        all_inputs = [
            np.array(make_rank_tensor(r, dtype).tolist(), reference_dtype)
            for r in range(world_size)
        ]
        for op, reducer in REDUCERS.items():
            if "float" in dtype and op.name.startswith("B"):
                with assert_raises(TypeError, f"cannot use {op}"):
                    dist.all_reduce(make_rank_tensor(rank, dtype), op)
                continue
            expected = functools.reduce(reducer, all_inputs).tolist()
            assert dist.all_reduce(x := make_rank_tensor(rank, dtype), op) is None
            assert x.tolist() == expected, (dtype, op)
            dist.reduce(x := make_rank_tensor(rank, dtype), world_size - 1, op)
            assert x.tolist() == (expected if rank == world_size - 1 else all_inputs[rank].tolist())
            inputs = [make_rank_tensor(rank, dtype)] * world_size
            dist.reduce_scatter(x, inputs, op)
            assert x.tolist() == expected, (dtype, op)


def check_reduction_edge_cases(rank, world_size):
    x = anygrad.tensor(rank * 3.0, requires_grad=True)
    work = dist.all_reduce(x, op=ReduceOp.AVG, async_op=True)
    assert work.wait() and work.is_completed() and x.item() == 1.5 * (world_size - 1)
    dist.all_reduce(
        x := anygrad.tensor([np.nan if r == rank else 1.0 for r in (0, -1)]), ReduceOp.MAX
    )
    assert x.isnan().tolist() == [True, False]
    dist.all_reduce(x := anygrad.tensor(2**60 + rank))
    assert x.item() == world_size * 2**60 + sum(range(world_size))
    for op in (ReduceOp.SUM, ReduceOp.MIN):
        dist.all_reduce(x := anygrad.zeros(0, 3), op)
        assert x.shape == (0, 3)
    with assert_raises(TypeError, "cannot use ReduceOp.AVG on anygrad.int64"):
        dist.all_reduce(anygrad.tensor([1]), ReduceOp.AVG)
    with assert_raises(TypeError, "tensor must be a Tensor, got a ndarray"):
        dist.all_reduce(np.zeros(3))


def check_broadcast_gather_and_scatter(rank, world_size):
    last_rank = world_size - 1
    for dtype in DTYPES:
        all_inputs = [make_rank_tensor(r, dtype) for r in range(world_size)]
        local_input, expected = all_inputs[rank], [x.tolist() for x in all_inputs]
        dist.broadcast(x := make_rank_tensor(rank, dtype), last_rank)
        assert x.tolist() == expected[last_rank]
        dist.all_gather(
            outputs := [make_rank_tensor(9, dtype) for _ in range(world_size)], local_input
        )
        assert [x.tolist() for x in outputs] == expected
        for shape in [(world_size, 2, 3), (world_size * 2, 3)]:
            dist.all_gather_into_tensor(gathered := local_input.new_zeros(shape), local_input)
            assert gathered.reshape(world_size, 2, 3).tolist() == expected
        outputs = (
            [make_rank_tensor(9, dtype) for _ in range(world_size)] if rank == last_rank else None
        )
        dist.gather(local_input, outputs, dst=last_rank)
        assert outputs is None or [x.tolist() for x in outputs] == expected
        dist.scatter(
            x := make_rank_tensor(9, dtype),
            all_inputs if rank == last_rank else None,
            src=last_rank,
        )
        assert x.tolist() == expected[rank]


def check_reduce_scatter_and_all_to_all(rank, world_size):
    table = anygrad.arange(world_size * world_size * 2.0).reshape(world_size, world_size, 2)
    dist.reduce_scatter_tensor(x := anygrad.zeros(2), table[rank].flatten(), ReduceOp.AVG)
    assert x.tolist() == table[:, rank].mean(0).tolist()
    dist.all_to_all_single(x := anygrad.zeros(world_size, 2), table[rank])
    assert x.tolist() == table[:, rank].tolist()
    # Each rank sends `r` rows to rank `r`, so rank 0 receives none.
    rows = anygrad.tensor(
        [10 * rank + r for r in range(world_size) for _ in range(r)], anygrad.int64
    )
    dist.all_to_all_single(
        x := rows.new_zeros(rank * world_size), rows, [rank] * world_size, [*range(world_size)]
    )
    assert x.tolist() == [10 * r + rank for r in range(world_size) for _ in range(rank)]
    with assert_raises(RuntimeError, "cannot split"):
        dist.all_to_all_single(table[0], table[0], [1] * (world_size + 1))
    with assert_raises(RuntimeError, f"for each of {world_size} ranks"):
        dist.all_gather([table] * (world_size + 1), table)
    with assert_raises(RuntimeError, rf"to hold {world_size} shards of float32\[2\] on \w+, got"):
        dist.all_gather_into_tensor(table, table[0, 0])


def check_object_collectives(rank, world_size):
    dist.all_gather_object(outputs := [None] * world_size, {"rank": anygrad.tensor(rank)})
    assert [output["rank"].item() for output in outputs] == list(range(world_size))
    dist.gather_object("x" * rank, outputs := [None] * world_size if rank == 0 else None)
    assert outputs == (["x" * r for r in range(world_size)] if rank == 0 else None)
    dist.broadcast_object_list(outputs := [rank, str(rank)], src=world_size - 1)
    assert outputs == [world_size - 1, str(world_size - 1)]
    dist.scatter_object_list(
        outputs := [None], [-r for r in range(world_size)] if rank == 0 else None
    )
    assert outputs == [-rank]


def check_send_and_recv(rank, world_size):
    if world_size == 1:
        with assert_raises(ValueError, "peer other than the calling rank"):
            dist.send(make_rank_tensor(0), 0)
    elif rank == 0:
        for dtype in DTYPES:
            dist.send(make_rank_tensor(0, dtype), 1, tag=7)
        dist.send(anygrad.arange(300_000), world_size - 1)
        dist.send(anygrad.zeros(3), 1, tag=1)
    if rank == 1:
        for dtype in DTYPES:
            assert dist.recv(x := make_rank_tensor(1, dtype), 0, tag=7) == 0
            assert x.tolist() == make_rank_tensor(0, dtype).tolist()
    if rank == world_size - 1 > 0:
        assert dist.recv(x := anygrad.zeros(300_000, dtype=anygrad.int64)) == 0
        assert x.equal(anygrad.arange(300_000))
    if rank == 1:
        with assert_raises(DistError, r"rank 0 sent float32\[3\], but .* recv is float32\[4\]"):
            dist.recv(anygrad.zeros(4), 0, tag=1)


def check_subgroup_collectives(rank, world_size):
    members = sorted({world_size - 1, world_size // 2})
    group = dist.new_group(members)
    assert dist.get_rank(group) == (members.index(rank) if rank in members else -1)
    assert dist.get_world_size(group) == (len(members) if rank in members else -1)
    dist.all_reduce(x := anygrad.tensor(rank + 1), group=group)
    assert x.item() == (sum(members) + len(members) if rank in members else rank + 1)
    dist.broadcast(x := anygrad.tensor(rank), world_size - 1, group)
    assert x.item() == (world_size - 1 if rank in members else rank)
    dist.barrier(group)
    dist.destroy_process_group(group)
    if rank in members:
        with assert_raises(ValueError, "destroyed"):
            dist.barrier(group)
    with assert_raises(ValueError, "distinct ranks"):
        dist.new_group([0, world_size])


def check_mismatched_calls_raise(rank, world_size):
    if world_size == 1:
        return
    x = anygrad.ones(2, 3)
    with assert_raises(DistError, r"rank 0: all_reduce float32\[2, 3\].*float32\[3, 2\]"):
        dist.all_reduce(x.T if rank else x)
    with assert_raises(DistError, "rank 0: all_reduce.*by SUM.*by MAX"):
        dist.all_reduce(x, ReduceOp.MAX if rank else ReduceOp.SUM)
    with assert_raises(DistError, "rank 0: broadcast.*from rank 0.*from rank 1"):
        dist.broadcast(x, rank)
    with assert_raises(DistError, "rank 0: synchronize at a barrier.*all_gather_object"):
        dist.all_gather_object([None] * world_size, 1) if rank else dist.barrier()
    with assert_raises(DistError, "rank 0 sends 1 elements to rank 1, which expects 2"):
        rows = anygrad.zeros(world_size * (rank + 1))
        dist.all_to_all_single(rows, rows)
    dist.all_reduce(x)
    assert x.tolist() == [[world_size] * 3] * 2


def check_compiled_collectives_match_eager(rank, world_size):
    def run_collectives(x):
        total, rows, maximum = x * 1, x.new_zeros(world_size, 2), x.long()
        dist.all_reduce(total)
        dist.all_gather_into_tensor(rows, total + x)
        dist.barrier()
        dist.all_reduce(maximum, ReduceOp.MAX)
        dist.broadcast(x, 0)
        if rank == 0 and world_size > 1:
            dist.send(rows * 2, 1)
        elif rank == 1:
            dist.recv(rows, 0)
        return total, rows, maximum, x

    compiled = anygrad.compile(run_collectives, fullgraph=True)
    for step_index in range(5):
        results = [f(anygrad.tensor([rank + 0.5, step_index])) for f in (run_collectives, compiled)]
        assert [x.tolist() for x in results[0]] == [x.tolist() for x in results[1]]
    assert compiled.get_stats().compiled_call_count == 3


def check_reinitialization(rank, world_size):
    dist.destroy_process_group()
    assert not dist.is_initialized() and "RANK" not in os.environ
    with assert_raises(ValueError, "init_process_group"):
        dist.get_rank()
    with assert_raises(ValueError, f"this is rank {rank} of {world_size}"):
        dist.init_process_group(world_size=world_size + 1)
    dist.init_process_group("gloo", "env://", rank=rank, world_size=world_size)
    dist.all_reduce(x := anygrad.ones(()))
    assert x.item() == world_size


run_checks(globals())
