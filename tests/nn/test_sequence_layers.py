"""Embeddings, recurrent layers and attention: reference values, compilation and invalid input."""

import copy
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_with_warmup, eager_and_compiled, to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad import nn, randn, tensor
from anygrad.autograd import gradcheck, gradgradcheck
from anygrad.core.engine import traverse_nodes
from anygrad.nn.utils import rnn

TABLE = [[1.0, -1.0], [2.0, -4.0], [3.0, -2.0]]


def make_output_and_grads_function(layer, call):
    def compute_output_and_grads(*args):
        output = call(*args)
        return output.detach(), *anygrad.autograd.grad(output.sin().sum(), list(layer.parameters()))

    return compute_output_and_grads


@eager_and_compiled
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [1, 0, 3]), ({"padding_idx": -1}, [1, 0, 0]), ({"scale_grad_by_freq": True}, [1, 0, 1])],
)
def test_embedding_accumulates_grads_of_repeated_indices(mode, options, expected):
    layer = nn.Embedding.from_pretrained(tensor([[1.0], [2.0], [3.0]]), freeze=False, **options)
    compute_weight_grad = mode(lambda x: anygrad.autograd.grad(layer(x).sum(), layer.weight)[0])
    assert compute_weight_grad(tensor([2, 0, 2, 2])).flatten().tolist() == expected


def test_padding_row_is_zero_initialized_and_pretrained_weight_is_frozen():
    assert nn.Embedding(3, 2, padding_idx=1).weight[1].tolist() == [0, 0]
    layer = nn.Embedding.from_pretrained(tensor(TABLE), padding_idx=1)
    assert layer.weight.tolist() == TABLE and not layer.weight.requires_grad
    assert repr(layer) == "Embedding(3, 2, padding_idx=1)"


@eager_and_compiled
def test_max_norm_renormalizes_only_selected_rows(mode):
    layer = nn.Embedding.from_pretrained(tensor([[3.0, 4.0], [6.0, 8.0], [0, 0.5]]), max_norm=1)
    assert_allclose(to_numpy(mode(layer)(tensor([0, 2]))), [[0.6, 0.8], [0, 0.5]], rtol=1e-6)
    assert_allclose(to_numpy(layer.weight), [[0.6, 0.8], [6, 8], [0, 0.5]], rtol=1e-6)


@pytest.mark.parametrize("index", [-1, 3])
def test_out_of_range_index_raises_and_leaves_weight_unchanged(index):
    layer = nn.Embedding.from_pretrained(tensor(TABLE), max_norm=1)
    with pytest.raises(IndexError, match=f"index {index} is out of range for an embedding of 3"):
        layer(tensor([0, index]))
    assert layer.weight.tolist() == TABLE


@eager_and_compiled
@pytest.mark.parametrize(
    ("bag_mode", "first_bag"), [("sum", [7, -10]), ("mean", [7 / 3, -10 / 3]), ("max", [3, -2])]
)
def test_embedding_bag_returns_zeros_for_empty_bag(mode, bag_mode, first_bag):
    layer = nn.EmbeddingBag.from_pretrained(tensor(TABLE), mode=bag_mode)
    bags = mode(layer)(tensor([1, 2, 1, 0]), tensor([0, 3, 3]))
    assert_allclose(to_numpy(bags), [first_bag, [0, 0], [1, -1]], rtol=1e-6)


def make_single_unit_layer(make_layer, weight_hh):
    layer = make_layer(1, 1)
    for name, parameter in layer.named_parameters():
        parameter.assign(weight_hh if "weight_hh" in name else float("weight_ih" in name))
    return layer


@eager_and_compiled
def test_relu_rnn_matches_reference_values(mode):
    layer = make_single_unit_layer(
        lambda *sizes: nn.RNN(*sizes, nonlinearity="relu", bidirectional=True), 2.0
    )
    output, final_state = mode(layer)(tensor([[1.0], [1.0], [-9.0]]))
    assert output.tolist() == [[1, 3], [3, 1], [0, 0]]
    assert final_state.tolist() == [[0], [3]]


@eager_and_compiled
def test_lstm_and_gru_cells_match_reference_values(mode):
    zero, one = tensor([0.0]), tensor([1.0])
    h, c = mode(make_single_unit_layer(nn.LSTMCell, 0.0))(zero, (one, one))
    assert (h.item(), c.item()) == pytest.approx((0.5 * math.tanh(0.5), 0.5))
    gate = 1 / (1 + math.exp(-1))
    expected = (1 - gate) * math.tanh(gate) + gate
    assert mode(make_single_unit_layer(nn.GRUCell, 1.0))(zero, one).item() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("class_name", ["RNN", "GRU", "LSTM"])
def test_recurrent_layer_matches_unrolled_cell(class_name):
    layer, cell, x = (
        getattr(nn, class_name)(2, 3),
        getattr(nn, f"{class_name}Cell")(2, 3),
        randn(4, 2, 2),
    )
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})

    def run_cell_loop(x):
        state, outputs = None, []
        for step in x:
            state = cell(step, state)
            outputs.append(state[0] if class_name == "LSTM" else state)
        return anygrad.stack(outputs)

    actual_results = make_output_and_grads_function(layer, lambda x: layer(x)[0])(x)
    for actual, expected in zip(
        actual_results, make_output_and_grads_function(cell, run_cell_loop)(x), strict=True
    ):
        assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-5)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("layer_class", "options"), [(nn.RNN, {}), (nn.GRU, {}), (nn.LSTM, {"proj_size": 1})]
)
def test_recurrent_layer_passes_gradgradcheck(layer_class, options):
    layer, x = layer_class(1, 2, **options).double(), randn(3, 2, 1).double().requires_grad_()

    def run_packed_layer(x, *_):
        return layer(rnn.pack_padded_sequence(x, [3, 2]))[0].data

    inputs = (x, *layer.parameters())
    assert gradcheck(run_packed_layer, inputs) and gradgradcheck(run_packed_layer, inputs)


def test_lstm_autograd_node_count_is_independent_of_sequence_length():
    layer = nn.LSTM(2, 2)
    short, long = (len(list(traverse_nodes([layer(randn(n, 1, 2))[0].grad_fn]))) for n in (2, 30))
    assert short == long


def test_packed_batch_matches_unbatched_sequences():
    layer, sequences = nn.GRU(2, 3, bidirectional=True), [randn(2, 2), randn(4, 2), randn(1, 2)]
    packed, final_state = layer(rnn.pack_sequence(sequences, enforce_sorted=False))
    assert packed.batch_sizes.tolist() == [3, 2, 1, 1]
    for index, output in enumerate(rnn.unpack_sequence(packed)):
        unbatched_output, unbatched_state = layer(sequences[index])
        assert_allclose(to_numpy(output), to_numpy(unbatched_output), atol=1e-6)
        assert_allclose(to_numpy(final_state[:, index]), to_numpy(unbatched_state), atol=1e-6)


def test_pack_and_pad_round_trip():
    padded = rnn.pad_sequence([tensor([1]), tensor([2, 3, 4])], batch_first=True, padding_value=9)
    assert padded.tolist() == [[1, 9, 9], [2, 3, 4]]
    packed = rnn.pack_padded_sequence(padded, [1, 3], batch_first=True, enforce_sorted=False)
    assert [field.tolist() for field in packed] == [[2, 1, 3, 4], [2, 1, 1], [1, 0], [1, 0]]
    repadded, lengths = rnn.pad_packed_sequence(packed.double(), batch_first=True)
    assert (repadded.tolist(), lengths.tolist()) == ([[1, 0, 0], [2, 3, 4]], [1, 3])


def test_rnn_and_attention_dropout_apply_only_in_training_mode():
    x, stacked, attention = (
        randn(3, 2, 4),
        nn.GRU(4, 4, 2, dropout=1),
        nn.MultiheadAttention(4, 2, 1),
    )
    assert stacked(x)[0].tolist() == stacked(-x)[0].tolist()
    assert stacked.eval()(x)[0].tolist() != stacked(-x)[0].tolist()
    assert not attention(x, x, x)[1].any()
    assert_allclose(to_numpy(attention.eval()(x, x, x)[1].sum(-1)), 1, rtol=1e-6)


@eager_and_compiled
def test_causal_attention_with_equal_scores_is_a_running_mean(mode):
    call_attention = mode(lambda x, v: F.scaled_dot_product_attention(x, x, v, is_causal=True))
    output = call_attention(anygrad.zeros(3, 2), tensor([[3.0], [5.0], [10.0]]))
    assert_allclose(to_numpy(output), [[3], [4], [6]], rtol=1e-6)


@eager_and_compiled
def test_fully_masked_query_returns_zeros_and_finite_grad(mode):
    x, mask = tensor([[1.0], [2.0]], requires_grad=True), tensor([[False, False], [False, True]])

    def compute_output_and_grads():
        output = F.scaled_dot_product_attention(x, x, x, mask)
        return output.detach(), anygrad.autograd.grad(output.sum(), x)[0]

    assert [actual.tolist() for actual in mode(compute_output_and_grads)()] == [
        [[0], [2]],
        [[0], [1]],
    ]


def test_is_causal_matches_explicit_causal_mask():
    layer, x = nn.MultiheadAttention(4, 2, add_bias_kv=True), randn(3, 4)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert mask.tolist() == [[0, -math.inf, -math.inf], [0, 0, -math.inf], [0, 0, 0]]
    masked, causal = layer(x, x, x, attn_mask=mask), layer(x, x, x, is_causal=True)
    assert masked[0].tolist() == causal[0].tolist()


LAYERS = {
    "GRU": (lambda: nn.GRU(4, 3, bidirectional=True), lambda layer, x: layer(x)[0]),
    "LSTM": (
        lambda: nn.LSTM(4, 3, 2, batch_first=True, proj_size=2),
        lambda layer, x: anygrad.cat([y.flatten() for y in (layer(x)[0], *layer(x)[1])]),
    ),
    "Transformer": (
        lambda: nn.Transformer(4, 2, 1, 1, 5, dropout=0),
        lambda layer, x: layer(x, -x, src_key_padding_mask=x[:, :, 0].T > 1, tgt_is_causal=True),
    ),
}


@pytest.mark.parametrize(("make_layer", "call"), LAYERS.values(), ids=LAYERS)
def test_compiled_sequence_layer_matches_eager(make_layer, call):
    layer, x = make_layer(), randn(3, 2, 4)
    compute_output_and_grads = make_output_and_grads_function(layer, lambda x: call(layer, x))
    for actual, expected in zip(
        compile_with_warmup(compute_output_and_grads)(x), compute_output_and_grads(x), strict=True
    ):
        assert_allclose(to_numpy(actual), to_numpy(expected), atol=2e-5)


def test_compiled_lstm_grad_matches_eager_after_parameter_replacement():
    layer, x = nn.LSTM(2, 2), randn(3, 2)
    forward = compile_with_warmup(lambda x: layer(x)[0])
    forward(x)
    layer.weight_hh_l0 = nn.Parameter(randn(8, 2))
    copied = copy.deepcopy(layer)
    forward(x).sum().backward()
    copied(x)[0].sum().backward()
    assert_allclose(
        to_numpy(layer.weight_hh_l0.grad), to_numpy(copied.weight_hh_l0.grad), atol=1e-6
    )


def test_numpy_input_converts_to_layer_dtype():
    output, _ = nn.LSTM(2, 3)(np.ones((4, 2)))
    assert (output.shape, output.dtype) == ((4, 3), anygrad.float32)


def call_embedding_bag(*args, **options):
    return F.embedding_bag(tensor([0, 1, 2]), tensor(TABLE), *args, **options)


def call_attention(x, **masks):
    return nn.MultiheadAttention(4, 2)(x, x, x, **masks)


INVALID_CALLS = {
    "must be integers": lambda: nn.Embedding(3, 2)(tensor([1.0])),
    "padding_idx 3 is out of range": lambda: nn.Embedding(3, 2, padding_idx=3),
    "mode must be": lambda: nn.EmbeddingBag(3, 2, mode="min"),
    "1-D input with 1-D offsets": call_embedding_bag,
    r"offsets\[0\] must be 0": lambda: call_embedding_bag(tensor([1])),
    "must be non-decreasing": lambda: call_embedding_bag(tensor([0, 2, 1])),
    "offset 4 is out of range": lambda: call_embedding_bag(tensor([0, 4])),
    "needs mode='sum'": lambda: call_embedding_bag(tensor([0]), per_sample_weights=randn(3)),
    r"last of size 2, got shape \(4, 3\)": lambda: nn.GRU(2, 3)(randn(4, 3)),
    r"state of shape \(1, 5, 3\)": lambda: nn.GRU(2, 3)(randn(4, 5, 2), randn(1, 1, 3)),
    r"a pair \(h, c\)": lambda: nn.LSTM(2, 3)(randn(4, 2), randn(2, 1, 3)),
    "float64 state": lambda: nn.RNNCell(2, 3)(randn(2), randn(3).double()),
    "at least one time step": lambda: nn.RNN(2, 3)(randn(0, 2)),
    "proj_size requires an LSTM": lambda: nn.GRU(2, 3, proj_size=1),
    "nonlinearity must be": lambda: nn.RNN(2, 3, nonlinearity="gelu"),
    "enforce_sorted=False": lambda: rnn.pack_padded_sequence(randn(3, 2), [1, 2]),
    "integers from 0 to 3": lambda: rnn.pack_padded_sequence(randn(3, 2), [4, 2]),
    "empty sequence": lambda: rnn.pack_padded_sequence(randn(3, 2), [2, 0]),
    "for 2 sequences": lambda: rnn.pack_padded_sequence(randn(3, 2), [2, 2, 2]),
    "must be non-increasing": lambda: nn.RNN(2, 3)(rnn.PackedSequence(randn(3, 2), tensor([1, 2]))),
    "multiple of num_heads": lambda: nn.MultiheadAttention(5, 2),
    "with 4, 4 and 4 features": lambda: call_attention(randn(3, 2, 5)),
    r"mask must have shape \(2, 3\)": lambda: call_attention(
        randn(3, 2, 4), key_padding_mask=randn(3, 2)
    ),
    "boolean or floating-point": lambda: call_attention(randn(1, 4), attn_mask=tensor([[1]])),
    "does not broadcast": lambda: F.scaled_dot_product_attention(
        *[randn(3, 4)] * 3, randn(2, 3, 3)
    ),
    "activation must be": lambda: nn.TransformerEncoderLayer(4, 2, activation="tanh"),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_descriptive_error(message):
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
        INVALID_CALLS[message]()
