"""Complete PyTorch programs give the same results under anygrad, with only the imports changed."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import anygrad

PROGRAMS = ["mlp", "cnn", "lstm", "gpt", "vae", "gan"]


def run_program(name, library, wrap_step=lambda step: step):
    """Return a program's log and final state, from library-independent initial weights."""
    path = Path(__file__).parent / "programs" / f"{name}.py"
    source = path.read_text()
    if library is anygrad:
        source = re.sub(r"(?m)^import torch$", "import anygrad as torch", source)
        source = re.sub(r"(?m)^(import|from) torch\b", r"\1 anygrad", source)

    def init_weights(model):
        rng = np.random.default_rng(1)
        for p in model.parameters():
            p.data.copy_(library.tensor(rng.uniform(-0.5, 0.5, tuple(p.shape))))
        return model

    namespace = {"__name__": name}
    exec(compile(source, path, "exec"), namespace)
    log, state = namespace["main"](init_weights, wrap_step)
    return {"log": log} | {key: value.tolist() for key, value in state.items()}


@cache
def run_with_pytorch(name):
    torch = pytest.importorskip("torch")
    # PyTorch's own test utilities, which another test imports, freeze the cudnn flags.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        return run_program(name, torch)


def assert_results_close(actual, expected):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key], value, 1e-4, 2e-5, equal_nan=False, err_msg=key)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_results_match_pytorch(name):
    assert_results_close(run_program(name, anygrad), run_with_pytorch(name))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_step_compiles_with_fullgraph_and_matches_eager(name):
    steps = []

    def compile_step(step):
        steps.append(anygrad.compile(step, fullgraph=True))
        return steps[0]

    assert_results_close(run_program(name, anygrad, compile_step), run_program(name, anygrad))
    assert re.match(r"[1-9]\d* calls replayed", steps[0].explain())
