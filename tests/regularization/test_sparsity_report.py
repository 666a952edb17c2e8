import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

import anygrad
from anygrad import nn
from anygrad.regularization import sparsity


def make_two_layer_model():
    model = nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2), nn.Linear(2, 1))
    model[0].weight.assign([[0.5, 0, 3], [0, 0, -4]])
    model[2].weight.assign([[0, -2]])
    return model


def test_report_lists_features_and_formats_counts():
    report = sparsity(make_two_layer_model(), np.array(["age", "height", "two\nlines"]))
    assert (report.kept, report.dropped) == (["age", "two\nlines"], ["height"])
    assert report.strongest(1) == [("two\nlines", 5)]
    assert report.weights == (4, 8)
    assert str(report).splitlines() == [
        "4 of 8 weights are zero (50.0%)",
        "  kept in   weights  inputs  units",
        "  0.weight    3 / 6   2 / 3  2 / 2",
        "  2.weight    1 / 2   1 / 2  1 / 1",
        "2 of 3 features are kept in 0.weight",
        "  'two\\nlines'    5",
        "  age           0.5",
    ]


@pytest.mark.parametrize("name", ["2", "2.weight"])
def test_input_layer_with_one_unit_reports_signed_strengths(name):
    assert sparsity(make_two_layer_model(), input_layer=name).strongest() == [(1, -2)]


def test_compiled_model_report_matches_eager():
    model = make_two_layer_model()
    assert sparsity(anygrad.compile(model)) == sparsity(model)


def test_report_formats_truncated_and_empty_feature_lists():
    layer = nn.Linear(1200, 1)
    assert str(sparsity(layer)).endswith("and 1,180 more")
    nn.init.zeros_(layer.weight)
    assert str(sparsity(layer)).endswith("0 of 1,200 features are kept in weight")


def test_tiny_and_nan_weights_count_as_nonzero():
    layer = nn.Linear(3, 2)
    layer.weight.assign([[1e-30, np.nan, 0], [0, 0, -0.0]])
    assert sparsity(layer).kept == [0, 1]


@pytest.mark.parametrize("cls", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("groups", [1, 2])
def test_kept_channels_have_nonzero_input_gradients(cls, groups):
    layer = cls(4, 6, 2, groups=groups, bias=False)
    nn.init.zeros_(layer.weight)
    layer.weight.detach()[3, 0, 1] = 1
    x = anygrad.ones(1, 4, 5, requires_grad=True)
    output = layer(x)
    output.sum().backward()
    report = sparsity(layer)
    assert report.kept == x.grad[0].any(1).nonzero().flatten().tolist()
    assert report.layers["weight"][1:] == ((1, 4), (1, 6))


def test_embedding_features_are_tokens():
    assert sparsity(nn.Embedding(3, 2, padding_idx=0), ["<pad>", "a", "b"]).kept == ["a", "b"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: sparsity(model, ["a", "b"]), ValueError, "has 2 names.*0.weight has 3"),
        (lambda model: sparsity(model, "abc"), TypeError, "order of the inputs, got a str"),
        (lambda model: sparsity(model, {"a": 2, "b": 0, "c": 1}), TypeError, "got a dict"),
        (lambda model: sparsity(model, input_layer="1"), ValueError, "are 0.weight, 2.weight"),
        (lambda model: sparsity(model[1]), ValueError, "LayerNorm has no weights"),
        (lambda model: sparsity(model).strongest(-1), ValueError, "count"),
    ],
)
def test_invalid_sparsity_arguments_raise_descriptive_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(make_two_layer_model())


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_imdb_example_selects_the_predictive_words(backend, optimizer, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    for split, label, index in itertools.product(["train", "test"], ["pos", "neg"], range(4)):
        directory = tmp_path / "aclImdb" / split / label
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{index}_5.txt").write_text(
            "a fine film" if label == "pos" else "a dull film"
        )
    options = {"backend": backend, "data": tmp_path, "output": tmp_path, "optimizer": optimizer}
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "imdb_words.py"))
    example["main"]([f"--{name}={value}" for name, value in (options | {"epochs": 5}).items()])
    stdout = capsys.readouterr().out
    assert "keeps 2 of 4 words; test accuracy 100.0%" in stdout
    assert "Positive, strongest first:\nfine\n\nNegative, strongest first:\ndull\n" in stdout
    assert (tmp_path / f"imdb_words_{optimizer}.png").stat().st_size
