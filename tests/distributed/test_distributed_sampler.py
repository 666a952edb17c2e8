import pytest

import anygrad
from anygrad.utils.data.distributed import DistributedSampler


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("row_count", "world_size"), [(10, 3), (9, 3), (2, 5), (4, 1), (0, 2)])
def test_shards_match_pytorch(row_count, world_size, drop_last):
    data = pytest.importorskip("torch.utils.data")
    for rank in range(world_size):
        actual, expected = (
            sampler_class(range(row_count), world_size, rank, shuffle=False, drop_last=drop_last)
            for sampler_class in (DistributedSampler, data.DistributedSampler)
        )
        assert (list(actual), len(actual)) == (list(expected), len(expected))


def test_shards_partition_one_permutation_per_epoch():
    samplers = [DistributedSampler(range(30), 3, rank, seed=5) for rank in range(3)]
    state, orders = anygrad.get_rng_state(), []
    for epoch in (0, 0, 1):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        orders.append([row for sampler in samplers for row in sampler])
        assert sorted(orders[-1]) == list(range(30))
    assert orders[0] == orders[1] != orders[2]
    assert anygrad.get_rng_state().equal(state)


def test_sampler_requires_process_group_and_valid_rank():
    with pytest.raises(ValueError, match="init_process_group"):
        DistributedSampler(range(3))
    with pytest.raises(ValueError, match="rank must be from 0 to 1, got 2"):
        DistributedSampler(range(3), 2, 2)
