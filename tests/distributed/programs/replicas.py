import copy
import warnings
from contextlib import nullcontext

import numpy as np
from check_runner import assert_raises, run_checks

import anygrad
from anygrad import distributed as dist, nn
from anygrad.compiler import CompileWarning
from anygrad.nn import functional as F
from anygrad.nn.parallel import DistributedDataParallel as DDP
from anygrad.utils.data import DataLoader, TensorDataset, random_split
from anygrad.utils.data.distributed import DistributedSampler

STEP_COUNT = 6


class Net(nn.Module):
    """A model with a column-major weight, a tied weight, a frozen bias and an unused layer."""

    def __init__(self):
        self.wide, self.unused = nn.Linear(512, 4), nn.Linear(4, 4)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad = False

    def forward(self, x):
        return self.second(self.first(self.wide(x).tanh()).tanh())


def make_batch(seed, row_count=12):
    rng = np.random.default_rng(seed)
    x, y = rng.standard_normal((row_count, 512), np.float32), rng.integers(0, 4, row_count)
    return anygrad.tensor(x), anygrad.tensor(y)


def shard_tensors(tensors, rank, world_size):
    return [x[rank::world_size].clone() for x in tensors]


def gather_objects(value):
    dist.all_gather_object(gathered := [None] * dist.get_world_size(), value)
    return gathered


def build_reference_and_ddp(rank, build=Net, **options):
    """Return rank 0's model, and a DDP model initialized with a different seed per rank."""
    models = []
    for seed in (0, rank):
        anygrad.manual_seed(seed)
        models.append(build())
    return models[0], DDP(models[1], **options)


def make_sgd(model):
    return anygrad.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def assert_replicas_match(reference, wrapped):
    """Assert that the replicas are bitwise identical to each other, and close to `reference`."""
    for actual, expected in zip(wrapped.parameters(), reference.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None)
        assert anygrad.allclose(actual, expected, rtol=1e-5, atol=1e-6)
        assert actual.grad is None or anygrad.allclose(
            actual.grad, expected.grad, rtol=1e-4, atol=1e-6
        )
    gathered = gather_objects([x.tolist() for x in wrapped.state_dict().values()])
    assert gathered == [gathered[0]] * len(gathered)


def make_train_step(model):
    optimizer, scaler = make_sgd(model), anygrad.GradScaler(anygrad.get_default_device(), 1024.0)

    def train_step(x, y):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()

    return train_step, scaler


def check_ddp_construction(rank, world_size):
    reference, wrapped = build_reference_and_ddp(rank)
    assert list(wrapped.state_dict()) == [f"module.{key}" for key in reference.state_dict()]
    assert nn.parallel.DistributedDataParallel is DDP and isinstance(wrapped.module, Net)
    assert_replicas_match(reference, wrapped)
    device_wrapped = DDP(reference, device_ids=[device := anygrad.get_default_device()])
    assert device_wrapped(make_batch(0)[0].cpu()).device == device
    if device != "cpu":
        with assert_raises(ValueError, "must match the module's device"):
            DDP(reference, device_ids=["cpu"])


def check_training_matches_single_process(rank, world_size):
    for is_compiled, options in [(False, {"bucket_cap_mb": 1e-4}), (True, {})]:
        reference, wrapped = build_reference_and_ddp(rank, **options)
        (reference_step, _), (step, scaler) = make_train_step(reference), make_train_step(wrapped)
        step = anygrad.compile(step, fullgraph=True, disable=not is_compiled)
        for step_index in range(STEP_COUNT + 1):
            x, y = make_batch(step_index)
            if step_index == STEP_COUNT - 1:  # One rank overflows, and all must skip the step.
                x[world_size - 1, 0] = np.nan
            reference_step(x, y)
            step(*shard_tensors((x, y), rank, world_size))
        assert_replicas_match(reference, wrapped)
        assert (
            scaler.get_scale() == 512 and bool(step.get_stats().compiled_call_count) == is_compiled
        )


def check_ranks_can_mix_compiled_traced_and_eager_steps(rank, world_size):
    _, wrapped = build_reference_and_ddp(rank)
    step = anygrad.compile(make_train_step(wrapped)[0], fullgraph=True, disable=rank == 2)
    for step_index in range(STEP_COUNT):
        step(*make_batch(step_index + rank, row_count=2 + step_index if rank == 1 else 2))
    assert bool(step.get_stats().compiled_call_count) == (rank == 0)
    gathered = gather_objects([x.tolist() for x in wrapped.parameters()])
    assert all(
        np.allclose(a, b, atol=1e-6)
        for rank_values in gathered
        for a, b in zip(rank_values, gathered[0], strict=True)
    )


def check_no_sync_accumulates_gradients(rank, world_size):
    def run_backward(model, x, y):
        F.cross_entropy(model(x), y).backward()

    for compile_target in ("none", "module", "backward"):
        reference, wrapped = build_reference_and_ddp(rank)
        model = anygrad.compile(wrapped, fullgraph=True) if compile_target == "module" else wrapped
        backward_function = (
            anygrad.compile(run_backward, fullgraph=True)
            if compile_target == "backward"
            else run_backward
        )
        optimizers = make_sgd(reference), make_sgd(wrapped)
        for step_index in range(4):
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            for micro_batch, should_sync in enumerate([False, True]):
                run_backward(reference, *make_batch(2 * step_index + micro_batch))
                with nullcontext() if should_sync else wrapped.no_sync():
                    backward_function(
                        model,
                        *shard_tensors(make_batch(2 * step_index + micro_batch), rank, world_size),
                    )
                totals = gather_objects(wrapped.module.wide.bias.grad.tolist())
                assert (totals[0] == totals[-1]) == should_sync
        assert_replicas_match(reference, wrapped)


def check_row_weighted_average_matches_single_process(rank, world_size):
    reference, wrapped = build_reference_and_ddp(rank)
    optimizers = make_sgd(reference), make_sgd(wrapped)

    @anygrad.compile(fullgraph=True)
    def train_step(x, y):
        optimizers[1].zero_grad()
        if len(x):
            with wrapped.no_sync():
                F.cross_entropy(wrapped(x), y).backward()
        wrapped.average_gradients(len(x))
        optimizers[1].step()

    for step_index, row_count in enumerate([7] * 4 + [1] * 4):
        x, y = make_batch(step_index, row_count)
        optimizers[0].zero_grad()
        F.cross_entropy(reference(x), y).backward()
        optimizers[0].step()
        train_step(*shard_tensors((x, y), rank, world_size))
    assert train_step.get_stats().compiled_call_count
    assert_replicas_match(reference, wrapped)
    wrapped.module.wide.bias.grad.fill_(np.nan if rank else 1)
    wrapped.average_gradients(anygrad.tensor(0 if rank else 5))
    assert wrapped.module.wide.bias.grad.tolist() == [1] * 4


class Heads(nn.Module):
    def __init__(self):
        self.heads = nn.ModuleList(nn.Linear(512, 4) for _ in range(3))

    def forward(self, x, head):
        return self.heads[head](x)


def train_heads(rank, world_size, select_head, compile_function, **options):
    """Train the head `select_head(rank, step_index)` on each rank."""
    reference, wrapped = build_reference_and_ddp(rank, Heads, **options)
    optimizers = make_sgd(reference), make_sgd(wrapped)

    @compile_function
    def train_step(x, y, head):
        optimizers[1].zero_grad()
        F.cross_entropy(wrapped(x, head), y).backward()
        optimizers[1].step()

    for step_index in range(STEP_COUNT):
        optimizers[0].zero_grad()
        for peer_rank in range(world_size):
            x, y = shard_tensors(make_batch(step_index), peer_rank, world_size)
            (
                F.cross_entropy(reference(x, select_head(peer_rank, step_index)), y) / world_size
            ).backward()
        optimizers[0].step()
        train_step(
            *shard_tensors(make_batch(step_index), rank, world_size), select_head(rank, step_index)
        )
    assert_replicas_match(reference, wrapped)


def check_unused_parameters(rank, world_size):
    compile_fullgraph = anygrad.compile(fullgraph=True)
    train_heads(
        rank,
        world_size,
        lambda rank, step: rank % 2,
        compile_fullgraph,
        find_unused_parameters=True,
    )
    with warnings.catch_warnings(action="ignore", category=CompileWarning):
        varying = lambda rank, step: rank * (step // 5)  # noqa: E731
        train_heads(rank, world_size, varying, anygrad.compile, find_unused_parameters=True)


def check_buffer_broadcast(rank, world_size):
    def build_model():
        return nn.Sequential(nn.Linear(512, 4), nn.BatchNorm1d(4))

    for broadcast_buffers in (True, False):
        wrapped = DDP(build_model(), broadcast_buffers=broadcast_buffers)
        step = anygrad.compile(
            make_train_step(wrapped)[0], fullgraph=True, disable=not broadcast_buffers
        )
        for step_index in range(STEP_COUNT):
            step(*shard_tensors(make_batch(step_index), rank, world_size))
            means = gather_objects(wrapped.module[1].running_mean.tolist())
            assert (means[0] == means[-1]) == broadcast_buffers
        assert bool(step.get_stats().compiled_call_count) == broadcast_buffers
    if rank == 0:  # Evaluation on one rank must not block.
        assert wrapped.eval()(make_batch(0)[0]).shape == (12, 4)


def check_multiple_wrappers_and_deepcopy(rank, world_size):
    (reference, wrapped), (head, wrapped_head) = (
        build_reference_and_ddp(rank, build) for build in (Net, lambda: nn.Linear(4, 4).double())
    )
    wrapped = copy.deepcopy(wrapped)
    for model, top, (x, y) in [
        (reference, head, make_batch(0)),
        (wrapped, wrapped_head, shard_tensors(make_batch(0), rank, world_size)),
    ]:
        loss = F.cross_entropy(top(model(x).double()), y)
        loss.backward(retain_graph=True)
        loss.backward(inputs=list(top.parameters()))
    assert_replicas_match(reference, wrapped)
    assert_replicas_match(head, wrapped_head)


def check_mismatched_models_raise(rank, world_size):
    is_last = rank == world_size - 1
    first, other = "on rank 0, but", f"on rank {world_size - 1}"
    with assert_raises(
        dist.DistError, rf"weight is float32\[2, 3\].* {first} float32\[2, 4\].* {other}"
    ):
        DDP(nn.Linear(3 + is_last, 2))
    with assert_raises(dist.DistError, f"parameter bias is float32.* {first} absent {other}"):
        DDP(nn.Linear(3, 2, bias=not is_last))
    with assert_raises(dist.DistError, f"{first} frozen float32"):
        DDP(nn.Linear(3, 2).requires_grad_(not is_last))
    with assert_raises(dist.DistError, rf"layer 1 is ReLU\(\) {first} Tanh"):
        DDP(nn.Sequential(nn.Linear(3, 2), nn.Tanh() if is_last else nn.ReLU()))
    with assert_raises(dist.DistError, rf"stride=\(1,\).* {first} Conv1d.*stride=\(2,\)"):
        DDP(nn.Conv1d(1, 1, 1, stride=1 + is_last))
    layers = [("a", nn.Linear(3, 2)), ("b", nn.Linear(3, 2))]
    with assert_raises(dist.DistError, "rank 0 has parameter a.weight where"):
        DDP(nn.ModuleDict(layers[:: -1 if is_last else 1]))


def compile_backward_step(model):
    return anygrad.compile(lambda x: model.zero_grad() or model(x).sum().backward(), fullgraph=True)


def check_replaced_layer_requires_new_wrapper(rank, world_size):
    reference, old_wrapper = build_reference_and_ddp(rank, lambda: nn.Sequential(nn.Linear(512, 4)))
    step = compile_backward_step(old_wrapper)
    for _ in range(STEP_COUNT):
        step(make_batch(0)[0])
    assert step.get_stats().compiled_call_count
    old_wrapper.module[0] = nn.Linear(512, 4)
    with assert_raises(RuntimeError, "0.weight was added after wrapping"):
        step(make_batch(0)[0])
    old_wrapper.module.load_state_dict(reference.state_dict())
    wrapped = DDP(old_wrapper.module)
    if rank:
        del old_wrapper, step
    make_train_step(reference)[0](*make_batch(0))
    make_train_step(wrapped)[0](*shard_tensors(make_batch(0), rank, world_size))
    assert_replicas_match(reference, wrapped)


def check_backward_inside_alone_skips_averaging(rank, world_size):
    step, x = (
        compile_backward_step(wrapped := DDP(nn.Linear(1, 1))),
        anygrad.full((1, 1), float(rank)),
    )
    for _ in range(STEP_COUNT if rank == 0 else 0):
        with dist.alone():
            step(x)
    step(x)
    assert wrapped.module.weight.grad.item() == (world_size - 1) / 2


def check_forward_rng_is_rank_local(rank, world_size):
    class RandomLayer(nn.Linear):
        def forward(self, x):
            return F.dropout(x) * (anygrad.rand(x.shape) < 0.5)

    wrapped, ones = DDP(RandomLayer(1, 1)), anygrad.ones(64 + 50 * rank)
    runs = []
    for model in (wrapped, anygrad.compile(wrapped, fullgraph=True), nn.Dropout()):
        anygrad.manual_seed(1)
        runs.append([tuple(model(ones)[:64].tolist()) for _ in range(5)])
        assert len({mask for masks in gather_objects(runs[-1]) for mask in masks}) == 5 * world_size
        shared = anygrad.randn(2).tolist(), random_split(range(9), [4, 5])[0].indices
        assert gather_objects(shared) == [shared] * world_size
    assert runs[0] == runs[1]


def check_checkpointed_dropout(rank, world_size):
    class CheckpointedDropout(nn.Linear):
        def forward(self, x):
            return anygrad.utils.checkpoint.checkpoint(F.dropout, x)

    x = anygrad.ones(64, requires_grad=True)
    (y := DDP(CheckpointedDropout(1, 1))(x)).sum().backward()
    assert x.grad.tolist() == y.tolist()


def check_sampler_partitions_dataset(rank, world_size):
    data = TensorDataset(anygrad.arange(6))
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
    local_rows = [row for (rows,) in loader for row in rows.tolist()]
    assert sorted(row for rows in gather_objects(local_rows) for row in rows) == list(range(6))


run_checks(globals())
