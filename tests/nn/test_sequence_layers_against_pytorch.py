"""Embeddings, recurrent layers and attention load PyTorch's state and match its results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import to_numpy

import anygrad

torch = pytest.importorskip("torch")

rng = np.random.default_rng(0)
TOKENS = np.array([[1, 4, 4, 0], [2, 4, 1, 1], [0, 0, 0, 0]])
CAUSAL_MASK = np.triu(np.ones((3, 3), bool), 1)
PADDING_MASK = np.array([[False, False, True], [False, False, False]])


def sample_normal(*shape):
    return rng.standard_normal(shape)


def assert_matches_pytorch(make_layer, *args, call_layer=None, **kwargs):
    """Compare the keys, outputs and all gradients of `make_layer(library.nn)`, in float64."""
    torch.manual_seed(0)
    module, torch_module = make_layer(anygrad.nn).double(), make_layer(torch.nn).double()
    for parameter in torch_module.parameters():  # Perturb, so that no bias is 0 and no scale is 1.
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.3)
    assert list(module.state_dict()) == list(torch_module.state_dict())
    module.load_state_dict({name: x.numpy() for name, x in torch_module.state_dict().items()})
    actual_results, expected_results = (
        compute_outputs_and_grads(
            library, layer, call_layer or (lambda _, layer, *a, **k: layer(*a, **k)), args, kwargs
        )
        for library, layer in ((anygrad, module), (torch, torch_module))
    )
    for actual, expected in zip(actual_results, expected_results, strict=True):
        if expected is None:
            assert actual is None
        else:
            assert_allclose(
                to_numpy(actual), to_numpy(expected), rtol=1e-8, atol=1e-10, strict=True
            )


def compute_outputs_and_grads(library, layer, call_layer, args, kwargs):
    tensor_by_array_id = {}

    def convert_argument(x):
        if isinstance(x, tuple):
            return tuple(map(convert_argument, x))
        if not isinstance(x, np.ndarray):
            return x
        return tensor_by_array_id.setdefault(
            id(x), library.tensor(x, requires_grad=x.dtype.kind == "f")
        )

    tensor_kwargs = {name: convert_argument(x) for name, x in kwargs.items()}
    outputs = list(
        tree_leaves(call_layer(library, layer, *convert_argument(args), **tensor_kwargs))
    )
    sample_weights = np.random.default_rng(1).standard_normal
    differentiable_outputs = [y for y in outputs if y is not None and y.requires_grad]
    sum(
        (y * library.tensor(sample_weights(tuple(y.shape)))).sum() for y in differentiable_outputs
    ).backward()
    sources = [*tensor_by_array_id.values(), *layer.parameters()]
    return [*outputs, *layer.parameters(), *(x.grad for x in sources)]


def tree_leaves(tree):
    return (
        (leaf for x in tree for leaf in tree_leaves(x))
        if isinstance(tree, tuple | list)
        else [tree]
    )


def parametrize_options(*options):
    return pytest.mark.parametrize("options", options, ids=lambda o: "-".join(o) or "default")


@pytest.mark.parametrize("tokens", [TOKENS, TOKENS[0], np.array(3)], ids=["2d", "1d", "0d"])
@parametrize_options(
    {}, {"padding_idx": -1}, {"max_norm": 0.9, "norm_type": 1}, {"scale_grad_by_freq": True}
)
def test_embedding_matches_pytorch(tokens, options):
    assert_matches_pytorch(lambda nn: nn.Embedding(5, 3, **options), tokens)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@parametrize_options({}, {"padding_idx": 0}, {"max_norm": 0.9}, {"include_last_offset": True})
def test_embedding_bag_matches_pytorch(mode, options):
    def make_layer(nn):
        return nn.EmbeddingBag(5, 3, mode=mode, **options)

    assert_matches_pytorch(make_layer, TOKENS)
    per_sample_weights = sample_normal(12) if mode == "sum" else None
    assert_matches_pytorch(
        make_layer, TOKENS.ravel(), np.array([0, 3, 3, 8, 12]), per_sample_weights
    )


RECURRENT = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu", "bias": False, "bidirectional": True}),
    ("GRU", {"batch_first": True}),
    ("GRU", {"bias": False, "num_layers": 2, "bidirectional": True}),
    ("LSTM", {}),
    ("LSTM", {"bias": False, "num_layers": 2, "batch_first": True}),
    ("LSTM", {"proj_size": 2, "num_layers": 2, "bidirectional": True}),
]


def make_initial_state(class_name, options, *batch):
    count = options.get("num_layers", 1) * (1 + options.get("bidirectional", False))
    h = sample_normal(count, *batch, options.get("proj_size", 5))
    return (h, sample_normal(count, *batch, 5)) if class_name == "LSTM" else h


@pytest.mark.parametrize(("class_name", "options"), RECURRENT)
def test_recurrent_layer_matches_pytorch(class_name, options):
    def make_layer(nn):
        return getattr(nn, class_name)(4, 5, **options)

    assert repr(make_layer(anygrad.nn)) == repr(make_layer(torch.nn))
    batch = 3 if options.get("batch_first") else 2
    assert_matches_pytorch(make_layer, sample_normal(3, 2, 4))
    assert_matches_pytorch(
        make_layer, sample_normal(3, 2, 4), make_initial_state(class_name, options, batch)
    )
    assert_matches_pytorch(make_layer, sample_normal(3, 4), make_initial_state(class_name, options))
    assert_matches_pytorch(make_layer, sample_normal(1, 1, 4))


@pytest.mark.parametrize("lengths", [[4, 2, 2], [1, 4, 3]], ids=["sorted", "unsorted"])
@pytest.mark.parametrize(("class_name", "options"), RECURRENT)
def test_recurrent_layer_on_packed_sequences_matches_pytorch(class_name, options, lengths):
    def call_layer(library, layer, x, state):
        rnn = library.nn.utils.rnn
        output, final_state = layer(
            rnn.pack_padded_sequence(x, lengths, True, lengths[0] == 4), state
        )
        return output, final_state, rnn.pad_packed_sequence(output, True, 0.5, total_length=6)

    state = make_initial_state(class_name, options, 3)
    assert_matches_pytorch(
        lambda nn: getattr(nn, class_name)(4, 5, **options),
        sample_normal(3, 5, 4),
        state,
        call_layer=call_layer,
    )


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("RNNCell", {}),
        ("RNNCell", {"nonlinearity": "relu", "bias": False}),
        ("GRUCell", {}),
        ("GRUCell", {"bias": False}),
        ("LSTMCell", {}),
        ("LSTMCell", {"bias": False}),
    ],
)
def test_recurrent_cell_matches_pytorch(class_name, options, batch):
    def make_layer(nn):
        return getattr(nn, class_name)(4, 5, **options)

    assert repr(make_layer(anygrad.nn)) == repr(make_layer(torch.nn))
    h = sample_normal(*batch, 5)
    assert_matches_pytorch(make_layer, sample_normal(*batch, 4))
    assert_matches_pytorch(
        make_layer,
        sample_normal(*batch, 4),
        (h, sample_normal(*batch, 5)) if class_name == "LSTMCell" else h,
    )


@parametrize_options({}, {"batch_first": True, "padding_value": -1.0}, {"padding_side": "left"})
def test_pad_and_pack_sequence_match_pytorch(options):
    def call_layer(library, _, *sequences):
        rnn = library.nn.utils.rnn
        packed = rnn.pack_sequence(sequences, enforce_sorted=False)
        return rnn.pad_sequence(sequences, **options), packed, rnn.unpack_sequence(packed)

    assert_matches_pytorch(
        lambda nn: nn.Identity(),
        sample_normal(2, 3),
        sample_normal(4, 3),
        sample_normal(1, 3),
        call_layer=call_layer,
    )


@parametrize_options(
    {},
    {"is_causal": True},
    {"scale": 0.3, "attn_mask": sample_normal(3, 5)},
    {"attn_mask": np.array([[True] * 5, [False] * 5, [True, False] * 2 + [True]])},
    {"enable_gqa": True},
)
def test_scaled_dot_product_attention_matches_pytorch(options):
    def call_layer(library, _, *args, **kwargs):
        return library.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    kv_head_count = 2 if "enable_gqa" in options else 4
    inputs = (
        sample_normal(2, 4, 3, 6),
        sample_normal(2, kv_head_count, 5, 6),
        sample_normal(2, kv_head_count, 5, 2),
    )
    assert_matches_pytorch(lambda nn: nn.Identity(), *inputs, call_layer=call_layer, **options)


@parametrize_options(
    {},
    {"bias": False, "batch_first": True},
    {"add_bias_kv": True, "add_zero_attn": True},
    {"kdim": 5, "vdim": 7},
)
def test_multihead_attention_matches_pytorch(options):
    def make_layer(nn):
        return nn.MultiheadAttention(6, 2, **options)

    def sample_batch(length, width):
        return (
            sample_normal(2, length, width)
            if options.get("batch_first")
            else sample_normal(length, 2, width)
        )

    kdim, vdim = options.get("kdim", 6), options.get("vdim", 6)
    inputs = sample_batch(4, 6), sample_batch(3, kdim), sample_batch(3, vdim)
    assert_matches_pytorch(make_layer, *inputs)
    assert_matches_pytorch(
        make_layer, *inputs, PADDING_MASK, attn_mask=np.triu(np.ones((4, 3), bool), 1)
    )
    assert_matches_pytorch(
        make_layer,
        *inputs,
        sample_normal(2, 3),
        attn_mask=sample_normal(4, 4, 3),
        average_attn_weights=False,
    )
    assert_matches_pytorch(make_layer, *inputs, need_weights=False)
    unbatched = sample_normal(4, 6), sample_normal(3, kdim), sample_normal(3, vdim)
    assert_matches_pytorch(
        make_layer, *unbatched, sample_normal(3), attn_mask=sample_normal(2, 4, 3)
    )
    if kdim == 6:
        assert_matches_pytorch(
            make_layer, *[sample_batch(3, 6)] * 3, attn_mask=CAUSAL_MASK, is_causal=True
        )


@pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
@pytest.mark.parametrize("is_batched", [True, False], ids=["batched", "unbatched"])
@parametrize_options(
    {},
    {"norm_first": True, "batch_first": True, "activation": "gelu"},
    {"bias": False, "layer_norm_eps": 0.1, "activation": abs},
)
def test_transformer_layers_match_pytorch(options, is_batched):
    options = {"dim_feedforward": 5, "dropout": 0.0, **options}
    shape = (3, 4) if not is_batched else (2, 3, 4) if "batch_first" in options else (3, 2, 4)
    x, memory, padding = (
        sample_normal(*shape),
        sample_normal(*shape),
        PADDING_MASK if is_batched else PADDING_MASK[0],
    )

    def make_encoder_layer(nn):
        return nn.TransformerEncoderLayer(4, 2, **options)

    def make_decoder_layer(nn):
        return nn.TransformerDecoderLayer(4, 2, **options)

    assert_matches_pytorch(make_encoder_layer, x, CAUSAL_MASK, padding)
    assert_matches_pytorch(make_decoder_layer, x, memory, CAUSAL_MASK, sample_normal(3, 3), padding)
    assert_matches_pytorch(
        lambda nn: nn.TransformerEncoder(make_encoder_layer(nn), 2), x, CAUSAL_MASK, is_causal=True
    )
    assert_matches_pytorch(
        lambda nn: nn.TransformerDecoder(make_decoder_layer(nn), 2, nn.LayerNorm(4)), x, memory
    )
    masks = CAUSAL_MASK.T, CAUSAL_MASK, CAUSAL_MASK, padding & False, padding, padding
    assert_matches_pytorch(lambda nn: nn.Transformer(4, 2, 1, 1, **options), memory, x, *masks)


def test_forward_and_backward_hooks_match_pytorch():
    def call_layer(library, layer, x, h):
        def replace_grad_input(module, grad_input, grad_output):
            return grad_input[0] * grad_output[0].sum(), grad_input[1] + 1

        layer.register_full_backward_hook(replace_grad_input)
        layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,))
        layer.register_forward_pre_hook(lambda module, args: (args[0] * 2, args[1]))
        layer.register_forward_hook(lambda module, args, output: output + args[1])
        return layer(x, h)

    assert_matches_pytorch(
        lambda nn: nn.GRUCell(4, 5), sample_normal(2, 4), sample_normal(2, 5), call_layer=call_layer
    )
