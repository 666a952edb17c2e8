"""The GPT examples, on a tiny text and on a tiny model in GPT-2's published layout."""

import importlib
import re
from pathlib import Path

import pytest

import anygrad

SMALL_MODEL_OPTIONS = ["--context=4", "--width=16", "--heads=2", "--blocks=1", "--batch-size=8"]


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


@pytest.mark.backends("numpy", "cupy")
def test_gpt_example_memorizes_repeated_line(import_example, backend, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("to bé\n" * 50, encoding="utf-8")
    options = [f"--backend={backend}", f"--data={text}", "--steps=200", "--lr=0.02", "--sample=12"]
    import_example("gpt").main([*SMALL_MODEL_OPTIONS, *options])
    output = capsys.readouterr().out
    assert float(re.findall(r"validation loss (\S+);", output)[-1]) < 0.05
    assert output.endswith("\nto bé\nto bé\n\n")


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("text", "message"), [(None, "cannot read --data"), ("short", "too short")]
)
def test_gpt_example_rejects_missing_or_short_text(import_example, tmp_path, capsys, text, message):
    if text:
        (tmp_path / "text.txt").write_text(text)
    with pytest.raises(SystemExit):
        import_example("gpt").main([*SMALL_MODEL_OPTIONS, f"--data={tmp_path / 'text.txt'}"])
    assert message in capsys.readouterr().err


def test_load_gpt2_transposes_pretrained_matrices(import_example, tmp_path):
    from safetensors.numpy import save_file

    shapes = {"wte.weight": (5, 2), "wpe.weight": (3, 2)}
    layers = {"ln_f": (2,), "h.0.ln_1": (2,), "h.0.ln_2": (2,), "h.0.attn.c_attn": (2, 6)}
    layers |= {"h.0.attn.c_proj": (2, 2), "h.0.mlp.c_fc": (2, 8), "h.0.mlp.c_proj": (8, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {f"transformer.{name}": anygrad.randn(s).numpy() for name, s in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = '{"vocab_size": 5, "n_positions": 3, "n_embd": 2, "n_head": 1, "n_layer": 1}'
    (tmp_path / "config.json").write_text(config)

    model = import_example("distilgpt2").load_gpt2(tmp_path)
    square_weight = weights["transformer.h.0.attn.c_proj.weight"]
    assert model.blocks[0].output_projection.weight.tolist() == square_weight.T.tolist()
    assert model.tokens.weight.tolist() == weights["transformer.wte.weight"].tolist()
    assert len(model.generate([1, 2], 3)) == 5
