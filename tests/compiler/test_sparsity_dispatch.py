"""Sparse matmul dispatch changes the speed of a step, but never its results."""

import numpy as np
import pytest
from support import to_numpy

import anygrad
from anygrad import nn, optim

ROW_COUNT, COLUMN_COUNT = 67, 1030


def make_batch(seed, density, dtype=np.float32):
    rng = np.random.default_rng(seed)
    rows = (rng.random((ROW_COUNT, COLUMN_COUNT)) < density) * rng.integers(
        1, 4, (ROW_COUNT, COLUMN_COUNT)
    )
    rows[3] = rows[:, 5] = 0
    return rows.astype(dtype)


def compare_with_eager(
    generate_outputs, width=16, make_optimizer=lambda p: optim.SGD(p, 0.03, weight_decay=0.1)
):
    """Compare what `generate_outputs(step, model)` yields, and return the last compiled one."""

    def run_script(compile):
        anygrad.manual_seed(0)
        model = nn.Linear(COLUMN_COUNT, width)
        optimizer = make_optimizer(model.parameters())

        @compile
        def step(x, scale):
            output = model(x.float())
            optimizer.zero_grad()
            ((output * 0.01).tanh() * scale).sum().backward()
            optimizer.step()
            return output.detach()

        def call_step(x, scale=None):
            scale = np.ones((ROW_COUNT, 1), np.float32) if scale is None else scale
            return step(anygrad.as_tensor(x), anygrad.tensor(scale))

        return [to_numpy(x) for x in generate_outputs(call_step, model)]

    expected, actual = (
        run_script(lambda function: function),
        run_script(anygrad.compile(fullgraph=True)),
    )
    for actual_array, expected_array in zip(actual, expected, strict=True):
        scale = np.abs(expected_array[np.isfinite(expected_array)]).max(initial=0)
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-4, atol=1e-5 * scale)
    return actual[-1]


def run_warmup_steps(step):
    for seed in range(4):
        step(make_batch(seed, 0.01))


@pytest.mark.parametrize(("width", "dtype"), [(1, np.float32), (4, np.uint8), (37, np.float32)])
def test_alternating_dense_and_sparse_batches_match_eager(width, dtype):
    def generate_outputs(step, model):
        for seed, density in enumerate([0.01, 0.01, 0.01, 0.9, 0.01, 0, 0.07, 0.9, 0.001]):
            yield step(make_batch(seed, density, dtype))
            yield from (model.weight.grad, model.weight, model.bias)

    compare_with_eager(generate_outputs, width)


def test_adam_updates_the_weights_of_all_zero_columns():
    def generate_outputs(step, model):
        for seed in range(7):
            step(make_batch(seed, 0.01))
            yield model.weight

    compare_with_eager(
        generate_outputs, make_optimizer=lambda parameters: optim.Adam(parameters, eps=1e-4)
    )


def test_dense_row_or_column_matches_eager():
    def generate_outputs(step, model):
        run_warmup_steps(step)
        for index in (np.s_[7], np.s_[:, 9]):
            x = make_batch(9, 0.01)
            x[index] = 0.5
            yield from (step(x), model.weight.grad, model.weight)

    compare_with_eager(generate_outputs)


@pytest.mark.parametrize("nonfinite", [np.inf, np.nan])
def test_zero_times_a_weight_that_is_not_finite_is_nan(nonfinite):
    def generate_outputs(step, model):
        run_warmup_steps(step)
        model.weight.data[2, 5] = nonfinite
        yield step(make_batch(9, 0.01))

    assert np.isnan(compare_with_eager(generate_outputs)).any(0).tolist() == [
        i == 2 for i in range(16)
    ]


@pytest.mark.parametrize("nonfinite", [np.inf, np.nan])
def test_zero_times_a_gradient_that_is_not_finite_is_nan(nonfinite):
    def generate_outputs(step, model):
        run_warmup_steps(step)
        scale = np.ones((ROW_COUNT, 1), np.float32)
        scale[3] = nonfinite
        step(make_batch(9, 0.01), scale)
        yield from (model.weight.grad, model.weight)

    assert np.isnan(compare_with_eager(generate_outputs)).all()


def test_weight_that_overflowed_in_the_previous_step_gives_nan():
    def generate_outputs(step, model):
        for seed in range(4):
            step(make_batch(seed, 0.01), np.zeros((ROW_COUNT, 1), np.float32))
        x = make_batch(9, 0)
        x[0, 5] = 1
        step(x, np.full((ROW_COUNT, 1), 1e20, np.float32))
        yield step(make_batch(10, 0.01))

    assert np.isnan(
        compare_with_eager(generate_outputs, make_optimizer=lambda p: optim.SGD(p, 1e30))
    ).all()


def test_nan_in_the_batch_is_not_a_zero():
    def generate_outputs(step, model):
        run_warmup_steps(step)
        x = make_batch(9, 0.01)
        x[8, 100] = np.nan
        yield step(x)

    assert np.isnan(compare_with_eager(generate_outputs)).any(1).tolist() == [
        i == 8 for i in range(ROW_COUNT)
    ]


@pytest.mark.parametrize("density", [0.01, 0.9])
def test_gradient_can_be_read_after_the_batch_and_weights_are_overwritten(density):
    def generate_outputs(step, model):
        run_warmup_steps(step)
        x = anygrad.tensor(make_batch(9, density))
        step(x)
        x.fill_(7)
        model.weight.data.zero_()
        yield model.weight.grad

    assert compare_with_eager(generate_outputs).any()
