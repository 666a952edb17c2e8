"""Other processes wait for each collective, so none may be dropped, repeated or reordered."""

import numpy as np
import pytest

import anygrad
from anygrad import nn
from anygrad.nn import functional as F
from anygrad.ops.collective import run_collective


class DoublingCollective:
    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return f"DoublingCollective({self.name})"

    def __call__(self, array):
        array[...] = array * 2
        print(end=self.name)  # A list would be guarded, so each append would be a cache miss.


A, B = DoublingCollective("a"), DoublingCollective("b")


def test_each_collective_runs_once_and_in_order(capsys):
    @anygrad.compile(fullgraph=True)
    def step(x):
        concatenated = anygrad.cat([x, x + 1])
        run_collective(x, A), run_collective(x, A), run_collective(x[:0], B)
        return (
            run_collective(concatenated, B) + concatenated,
            run_collective(anygrad.cat([x, x]), A),
            x + 0,
        )

    for _ in range(5):
        results = step(anygrad.tensor([1.0, 2.0]))
        assert [x.tolist() for x in results] == [[3, 6, 6, 9], [2, 4, 2, 4], [1, 2]]
        assert capsys.readouterr().out == "aabba"


def test_failed_bounds_check_repeats_no_collective(capsys):
    total = anygrad.zeros(3)

    @anygrad.compile(fullgraph=True)
    def step(first, second):
        encoded = F.one_hot(first, 3).float()
        total.add_(F.one_hot(run_collective(second, A), 3)[0] + run_collective(encoded, B)[0])

    one, three = anygrad.tensor([1]), anygrad.tensor([3])
    for _ in range(4):
        step(one, one)
    for arguments, expected in [((three, one), ""), ((one, three), "a")]:
        capsys.readouterr()
        with pytest.raises(IndexError, match="out of range"):
            step(*arguments)
            total.backend.synchronize()
        assert capsys.readouterr().out == expected
        assert total.tolist() == [0, 8, 4]


def test_dense_fallback_repeats_no_collective(capsys):
    layer = nn.Linear(1024, 16)

    @anygrad.compile(fullgraph=True)
    def step(x):
        with anygrad.no_grad():
            return run_collective(layer.bias, A) + layer(x)

    x = np.zeros((128, 1024), np.float32)
    for _ in range(4):
        step(anygrad.tensor(x))
    x[5] = 1
    capsys.readouterr()
    result = step(anygrad.tensor(x))
    assert capsys.readouterr().out == "a"
    assert anygrad.allclose(result, layer(x) + 2 * layer.bias, atol=1e-5)
