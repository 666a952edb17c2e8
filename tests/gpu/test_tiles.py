"""Matmuls, convolutions, attention and RNNs in generated kernels match eager mode."""

import numpy as np
import pytest
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad import nn
from anygrad.nn import functional as F
from anygrad_cupy.codegen import loops, matmul_tiles
from anygrad_cupy.codegen.block_fusion import _estimate_costs_by_block_count
from anygrad_cupy.codegen.launch_plan import KernelLaunch

pytestmark = pytest.mark.backends("numpy", "cupy")


@pytest.fixture(params=[(4, 16), (8, 8), (16, 64), (64, 64), (256, 4)], ids=str)
def forced_tile(request, monkeypatch):
    """Force one tile size wherever it is valid, and return its text in kernel descriptions."""

    def iter_forced_configs(features, block_shape):
        for config in matmul_tiles.iter_tile_configs(features, block_shape):
            if (config.rows.tile_size, config.columns.tile_size) == request.param:
                yield config._replace(
                    cost=config.cost._replace(serial_load_count=0, compute_cycles=0)
                )

    monkeypatch.setattr(loops, "iter_tile_configs", iter_forced_configs)
    for cached in (loops.select_loop_config, _estimate_costs_by_block_count):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    return "in tiles of {} by {}".format(*request.param)


def add_grads(function, *weights):
    def compute_output_and_grads(x):
        y = function(x)
        return [y.detach(), *anygrad.autograd.grad(y.sin().sum(), [x, *weights])]

    return compute_output_and_grads


def assert_only_generated_kernels(plan, max_launch_count):
    assert all(isinstance(launch, KernelLaunch) for launch in plan.launches)
    assert len(plan.launches) <= max_launch_count


def test_each_tile_size_handles_remainders_in_every_layout(check_compiled, forced_tile):
    b, c = anygrad.randn(75, 39)[:, 1:-1], anygrad.randn(37, 75)

    def compute_matmuls(a):
        batches = a[:130].view(2, 65, 75)
        return [(a @ b).tanh(), a.flip(0) @ c.T + c[:, 0], (c @ a.T).T, batches.mT @ batches]

    if plan := check_compiled(compute_matmuls, anygrad.randn(131, 75)):
        assert any(forced_tile in description for description in plan.descriptions)


def test_tile_with_remainder_updates_weights_in_place(executables, forced_tile):
    x, output_grad, weight = anygrad.randn(70, 133), anygrad.randn(70, 35), anygrad.zeros(133, 35)

    @anygrad.compile(fullgraph=True)
    def run_step(x):
        weight.add_(x.T @ output_grad)

    for _ in range(4):
        run_step(x)
    np.testing.assert_allclose(to_numpy(weight), 4 * to_numpy(x.T @ output_grad), atol=1e-4)
    assert executables is None or f"update in place, {forced_tile}" in run_step.explain()


def test_elements_outside_an_operand_do_not_affect_the_matmul(check_compiled):
    a, b = anygrad.full((40, 64), np.nan), anygrad.full((64, 48), np.inf)
    a[:35, :51], b[:51, :41] = anygrad.randn(35, 51), anygrad.randn(51, 41)
    a[3, 50] = np.inf
    check_compiled(lambda a: [a[:35, :51] @ b[:51, :41]], a)


@pytest.mark.parametrize("k_size", [4096, 4099])
def test_matmul_with_large_k_uses_split_k(check_compiled, k_size):
    if plan := check_compiled(lambda x: [x[:, :12].T @ x[:, 12:]], anygrad.randn(k_size, 23)):
        assert_only_generated_kernels(plan, 2)
        assert plan.launches[0].block_count >= 16


@pytest.mark.parametrize("forced_tile", [(64, 64)], indirect=True)
def test_tile_accumulation_over_large_k_is_accurate(executables, forced_tile):
    a, b = anygrad.full((64, 4099), 0.1), anygrad.ones(4099, 64)
    np.testing.assert_allclose(to_numpy(compile_with_warmup(lambda a: a @ b)(a)), 409.9, 1e-5)
    assert executables is None or any(
        forced_tile in description for description in executables[-1].launch_plan.descriptions
    )


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(5, 9, 4, dilation=2), (3, 5, 61)),
        (lambda: nn.Conv2d(3, 10, (3, 5), stride=(2, 1), padding=2), (5, 3, 17, 13)),
        (lambda: nn.Conv2d(6, 8, 3, padding=1, groups=2, padding_mode="reflect"), (2, 6, 11, 9)),
        (lambda: nn.ConvTranspose2d(7, 5, 3, stride=2), (3, 7, 6, 5)),
        (lambda: nn.Conv3d(2, 6, 3), (2, 2, 7, 8, 9)),
    ],
    ids=["dilated", "strided", "grouped", "transposed", "3-D"],
)
def test_convolutions_and_their_gradients_match_eager(check_compiled, layer, shape):
    layer = layer()
    check_compiled(add_grads(layer, *layer.parameters()), anygrad.randn(shape, requires_grad=True))


def test_convolution_allocates_no_im2col_buffer(check_compiled):
    layer, x = nn.Conv2d(8, 8, 5, padding=2), anygrad.randn(3, 8, 19, 19, requires_grad=True)
    if plan := check_compiled(add_grads(layer, *layer.parameters()), x):
        assert_only_generated_kernels(plan, 6)
        assert plan.arena.size < 25 * to_numpy(x).nbytes / 2


@pytest.mark.parametrize("token_count", [32, 37])
def test_short_sequence_attention_fuses_into_one_launch(check_compiled, token_count):
    def compute_attention(x):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    x = anygrad.randn(4, token_count, 3, 3, 16, requires_grad=True)
    check_compiled(add_grads(compute_attention), x)
    if plan := check_compiled(lambda x: [compute_attention(x)], x.detach()):
        assert_only_generated_kernels(plan, 1)


@pytest.mark.parametrize("layer_class", [nn.RNN, nn.GRU, nn.LSTM])
def test_small_rnn_fuses_time_steps_into_few_launches(check_compiled, layer_class):
    layer = layer_class(7, 24)
    run_step = add_grads(lambda x: layer(x)[0], *layer.parameters())
    if plan := check_compiled(run_step, anygrad.randn(24, 6, 7, requires_grad=True)):
        assert_only_generated_kernels(plan, 10)


@pytest.mark.backends("numpy")
def test_long_rnn_stays_within_the_kernel_argument_limit(executables):
    layer, x = nn.GRU(3, 8), anygrad.randn(300, 2, 3)
    with anygrad.no_grad():
        actual, expected = compile_with_warmup(lambda x: layer(x)[0])(x), layer(x)[0]
    np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-5)
    assert_only_generated_kernels(executables[-1].launch_plan, 30)
