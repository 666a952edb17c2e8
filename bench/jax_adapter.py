"""The workloads in JAX: the whole step under `jax.jit`, with its state donated."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.frameworks import TrainingSetup
from bench.workloads import ADAM_BETAS, ADAM_EPS, Workload

State = tuple[list[Array], Any]  # The parameters and the optimizer state.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "ReLU": jax.nn.relu,
    "LeakyReLU": jax.nn.leaky_relu,
    "ELU": jax.nn.elu,
    "GELU": partial(jax.nn.gelu, approximate=True),
    "SiLU": jax.nn.silu,
    "Tanh": jnp.tanh,
}


def _run_mlp(workload: Workload, parameters: list[Array], x: Array) -> Array:
    for layer_index, (weight, bias) in enumerate(
        zip(parameters[::2], parameters[1::2], strict=True)
    ):
        x = (ACTIVATIONS[workload.activation](x) if layer_index else x) @ weight + bias
    return x


def _run_cnn(workload: Workload, parameters: list[Array], x: Array) -> Array:
    *filters, weight, bias = parameters
    x = x.transpose(0, 2, 3, 1)
    for kernel, conv_bias in zip(filters[::2], filters[1::2], strict=True):
        layout = ("NHWC", "WHIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        batch_size, image_size, _, channels = x.shape
        x = ACTIVATIONS[workload.activation](x + conv_bias)
        x = x.reshape(batch_size, image_size // 2, 2, image_size // 2, 2, channels).max((2, 4))
    return x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ weight + bias


def _get_compute_dtype(workload: Workload) -> Any:
    return jnp.bfloat16 if workload.uses_bfloat16 else jnp.float32


def _run_conv_net(workload: Workload, parameters: list[Array], x: Array) -> Array:
    """Run a resnet or a mobilenet. It keeps no running statistics, which training never reads."""
    remaining, dtype = iter(parameters), _get_compute_dtype(workload)

    def apply_conv_norm(x: Array, stride: int, groups: int = 1) -> Array:
        kernel = next(remaining).astype(dtype)
        x = jax.lax.conv_general_dilated(
            x,
            kernel,
            (stride, stride),
            [(len(kernel) // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "WHIO", "NHWC"),
            feature_group_count=groups,
        )
        x = jax.nn.standardize(x.astype(jnp.float32), (0, 1, 2), epsilon=1e-5)
        return (x * next(remaining) + next(remaining)).astype(dtype)

    x = jax.nn.relu(apply_conv_norm(x.transpose(0, 2, 3, 1).astype(dtype), 1))
    for inputs, _, stride in workload.conv_blocks:
        groups = inputs if workload.model == "mobilenet" else 1
        y = apply_conv_norm(jax.nn.relu(apply_conv_norm(x, stride, groups)), 1)
        if workload.model == "resnet":
            y += apply_conv_norm(x, stride) if stride > 1 else x
        x = jax.nn.relu(y)
    weight, bias = (parameter.astype(dtype) for parameter in remaining)
    return x.mean((1, 2)) @ weight + bias


def _run_gpt(workload: Workload, parameters: list[Array], tokens: Array) -> Array:
    remaining, dtype = iter(parameters), _get_compute_dtype(workload)
    has_cudnn = workload.uses_bfloat16 and jax.default_backend() != "cpu"
    attend = partial(jax.nn.dot_product_attention, implementation="cudnn" if has_cudnn else None)
    activate = ACTIVATIONS[workload.activation]
    if workload.exact_gelu:
        activate = partial(jax.nn.gelu, approximate=False)

    def apply_linear(x: Array) -> Array:
        return x.astype(dtype) @ next(remaining).astype(dtype) + next(remaining).astype(dtype)

    def apply_layer_norm(x: Array) -> Array:
        return jax.nn.standardize(x, epsilon=1e-5) * next(remaining) + next(remaining)

    x = next(remaining)[tokens] + next(remaining)
    for _ in range(workload.blocks):
        heads = apply_linear(apply_layer_norm(x)).reshape(*tokens.shape, 3 * workload.heads, -1)
        attended = attend(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += apply_linear(attended.reshape(x.shape))
        x += apply_linear(activate(apply_linear(apply_layer_norm(x))))
    return apply_linear(apply_layer_norm(x))


def _run_lstm(workload: Workload, parameters: list[Array], tokens: Array) -> Array:
    embedding, *layers, weight, bias = parameters
    x = embedding[tokens.T]
    for start in range(0, len(layers), 4):
        x = _run_lstm_layer(x, *layers[start : start + 4])
    return (x @ weight + bias).swapaxes(0, 1)


def _run_lstm_layer(
    x: Array, weight_ih: Array, weight_hh: Array, bias_ih: Array, bias_hh: Array
) -> Array:
    def run_step(
        state: tuple[Array, Array], input_projection: Array
    ) -> tuple[tuple[Array, Array], Array]:
        i, f, g, o = jnp.split(input_projection + state[0] @ weight_hh, 4, axis=1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], len(weight_hh)))
    input_projections = x @ weight_ih + bias_ih + bias_hh
    # On a GPU the host launches each loop iteration. A full unroll is slow to compile.
    unroll = 1 if jax.default_backend() == "cpu" else 5
    return jax.lax.scan(run_step, (zeros, zeros), input_projections, unroll=unroll)[1]


def _compute_cross_entropy(logits: Array, labels: Array) -> Array:
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, labels[..., None], -1)


MODELS = {
    "perceptron": _run_mlp,
    "dynamic_ffn": _run_mlp,
    "cnn": _run_cnn,
    "resnet": _run_conv_net,
    "mobilenet": _run_conv_net,
    "gpt": _run_gpt,
    "lstm": _run_lstm,
}
LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "squared": lambda out, y: (out - y) ** 2,
    "cross_entropy": _compute_cross_entropy,
    "next_token": _compute_cross_entropy,
    "binary": lambda out, y: jax.nn.softplus(out) - out * y,
}


class JaxAdapter:
    def __init__(self, backend: str) -> None:
        # With the platform named, a missing GPU is an error and not a run on the CPU.
        jax.config.update("jax_platforms", "cuda,cpu" if backend == "cupy" else "cpu")
        jax.config.update("jax_default_matmul_precision", "highest")
        if backend == "numpy":
            jax.config.update("jax_cpu_enable_async_dispatch", False)
        self.device = jax.devices("cuda" if backend == "cupy" else "cpu")[0]

    def describe_environment(self) -> dict[str, str]:
        return {"JAX": f"{jax.__version__} on {self.device.device_kind}"}

    def prepare_training(self, mode: str, workload: Workload) -> TrainingSetup:
        # Transposed, since JAX's layers store their weights as (in, out).
        parameters = [
            jnp.array(value if spec.is_embedding else np.ascontiguousarray(value.T))
            for spec, value in zip(
                workload.get_parameter_specs(), workload.make_parameters(), strict=True
            )
        ]
        state: State = parameters, None
        if workload.optimizer != "SGD":
            means, squares = ([jnp.zeros_like(p) for p in parameters] for _ in range(2))
            state = parameters, (jnp.zeros((), jnp.float32), means, squares)
        update = jax.jit(partial(_update_state, workload), donate_argnums=0)

        def run_step(*batch: Array) -> Array:
            nonlocal state
            state, loss = update(state, *batch)
            return loss

        return TrainingSetup(
            run_step, _make_batch_source(workload), lambda: jax.block_until_ready(state)
        )

    def release_memory(self) -> None:
        jax.clear_caches()
        gc.collect()

    def get_peak_bytes(self) -> None:
        """Return None: JAX's peak covers the whole process, and cannot be reset per workload."""


def _update_state(
    workload: Workload, state: State, x: Array, y: Array, row_indices: Array | None = None
) -> tuple[State, Array]:
    if row_indices is not None:
        x, y = x[row_indices], y[row_indices]
    (parameters, optimizer_state), loss_function = state, LOSSES[workload.loss]
    model = partial(MODELS[workload.model], workload)
    loss, grads = jax.value_and_grad(lambda values: loss_function(model(values, x), y).mean())(
        parameters
    )
    if workload.optimizer == "AdamW":  # Decoupled decay bypasses the moment estimates.
        grads, optimizer_state = _compute_adam_update(grads, *optimizer_state)
    grads = jax.tree.map(
        lambda grad, p: grad + workload.weight_decay * p if p.ndim > 1 else grad, grads, parameters
    )
    if workload.optimizer == "Adam":
        grads, optimizer_state = _compute_adam_update(grads, *optimizer_state)
    return (
        jax.tree.map(lambda p, grad: p - workload.lr * grad, parameters, grads),
        optimizer_state,
    ), loss


def _compute_adam_update(
    grads: list[Array], step_count: Array, means: list[Array], squares: list[Array]
) -> tuple[list[Array], Any]:
    (beta1, beta2), step_count = ADAM_BETAS, step_count + 1
    means = jax.tree.map(lambda mean, grad: beta1 * mean + (1 - beta1) * grad, means, grads)
    squares = jax.tree.map(lambda old, grad: beta2 * old + (1 - beta2) * grad**2, squares, grads)
    updates = [
        mean / (1 - beta1**step_count) / (jnp.sqrt(square / (1 - beta2**step_count)) + ADAM_EPS)
        for mean, square in zip(means, squares, strict=True)
    ]
    return updates, (step_count, means, squares)


def _make_batch_source(workload: Workload) -> Callable[[int | None], Iterable[Sequence[Array]]]:
    if not workload.shuffled_rows:
        batches = jax.block_until_ready(jax.tree.map(jnp.array, workload.make_batches()))
        return lambda seed: batches
    x, y = jax.block_until_ready(jax.tree.map(jnp.array, workload.make_examples()))
    rng, batch_size = np.random.default_rng(0), workload.batch_size
    split = jax.jit(
        lambda order: jnp.split(order, list(range(batch_size, workload.row_count, batch_size)))
    )

    def get_epoch_batches(seed: int | None) -> list[Sequence[Array]]:
        order = (
            rng.permutation(workload.row_count) if seed is None else workload.get_row_order(seed)
        )
        # The step gathers the rows itself, which saves a dispatch.
        return [(x, y, row_indices) for row_indices in split(order.astype(np.int32))]

    return get_epoch_batches
