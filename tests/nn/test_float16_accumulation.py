"""Means whose element count exceeds the float16 range."""

import pytest
from support import eager_and_compiled

import anygrad
import anygrad.nn.functional as F

pytestmark = pytest.mark.backends("numpy", "cupy")
ELEMENT_COUNT = 2**17


@eager_and_compiled
def test_embedding_means_do_not_overflow(mode):
    def compute_bag_mean_and_grad(index, table):
        rows = F.embedding(index, table, scale_grad_by_freq=True)
        (grad,) = anygrad.autograd.grad(rows, table, anygrad.ones_like(rows))
        return F.embedding_bag(index, table.detach(), mode="mean"), grad

    table = anygrad.ones(1, 1).half().requires_grad_()
    results = mode(compute_bag_mean_and_grad)(anygrad.zeros(1, ELEMENT_COUNT).long(), table)
    assert [(x.item(), x.dtype) for x in results] == [(1, anygrad.float16)] * 2


@eager_and_compiled
def test_kl_div_batchmean_does_not_overflow(mode):
    target = anygrad.ones(ELEMENT_COUNT, 1).half()
    loss = mode(lambda y: F.kl_div(-y, y, reduction="batchmean"))(target)
    assert (loss.item(), loss.dtype) == (1, anygrad.float16)
