"""Module paths and utilities that PyTorch programs rely on, and the page that lists the names."""

import copy
import importlib
import math
import runpy
import subprocess
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import nn
from anygrad.autograd import Variable
from anygrad.distributions import Categorical, Normal, kl_divergence
from anygrad.nn.modules.batchnorm import _BatchNorm
from anygrad.nn.modules.utils import _pair

ROOT = Path(__file__).parent.parent
PATHS = [
    "nn.functional", "nn.init", "nn.parameter", "nn.modules.module", "nn.modules.loss",
    "nn.utils.rnn", "nn.utils.clip_grad", "optim.lr_scheduler", "optim.optimizer", "optim.adamw",
    "utils.data.dataset", "utils.data.dataloader", "utils.data.sampler", "utils.checkpoint",
    "autograd.function", "func", "linalg", "special", "cuda", "random", "backends.cudnn",
    "distributions.normal", "distributions.categorical", "distributed", "nn.parallel",
    "utils.data.distributed", "optim.swa_utils", "sparse",
]  # fmt: skip


def test_submodules_import_and_are_attributes():
    for path in PATHS:
        module = importlib.import_module(f"anygrad.{path}")
        assert reduce(getattr, path.split("."), anygrad) is module


@pytest.mark.backends("numpy")
def test_import_registers_no_torch_module():
    modules = ", ".join(f"anygrad.{path}" for path in PATHS)
    script = (
        f"import sys; sys.path[:0] = {sys.path!r}; import {modules}"
        "\nassert not [name for name in sys.modules if name.startswith('torch')]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.backends("numpy")
def test_names_page_matches_exported_names():
    script = runpy.run_path(str(ROOT / "docs" / "list_names.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    for path in script["NAMESPACES"]:
        listed = script["parse_offered_names"](page, path)
        assert listed == script["get_offered_names"](path), "run python docs/list_names.py"


def test_exported_names_include_1d_2d_and_3d_functions():
    get_offered_names = runpy.run_path(str(ROOT / "docs" / "list_names.py"))["get_offered_names"]
    assert {"conv2d", "max_pool1d", "dropout3d"} <= get_offered_names("nn.functional")


@eager_and_compiled
def test_variable_creates_new_leaf(mode):
    def compute_gradient(x):
        leaf = Variable(x * 2, requires_grad=True)
        return anygrad.autograd.grad((leaf * Variable(leaf)).sum(), leaf)[0]

    assert mode(compute_gradient)(anygrad.tensor([1.0, 2])).tolist() == [2, 4]


def test_variable_supports_legacy_isinstance_and_volatile():
    x = anygrad.zeros(2)
    assert isinstance(x, Variable) and not isinstance([0], Variable)
    with pytest.warns(UserWarning, match="no_grad"):
        Variable(x, volatile=True).add_(1)
    assert x.tolist() == [1, 1]
    with pytest.raises(TypeError, match="data to be a Tensor, got list"):
        Variable([0])


@pytest.mark.parametrize("thread_count", [0, 1.5, "2"])
def test_set_num_threads_rejects_invalid_count(thread_count):
    initial_count = anygrad.get_num_threads()
    with pytest.raises(ValueError, match="positive integer"):
        anygrad.set_num_threads(thread_count)
    assert anygrad.get_num_threads() == initial_count


def test_pytorch_utility_names_are_supported():
    model = nn.Sequential(nn.Conv1d(2, 3, 5), nn.BatchNorm1d(3))
    assert isinstance(model._modules["1"], _BatchNorm)
    assert (_pair(3), _pair([1, 2])) == ((3, 3), (1, 2))
    assert nn.init._calculate_fan_in_and_fan_out(model[0].weight) == (10, 15)
    assert str(model.load_state_dict(model.state_dict())) == "<All keys matched successfully>"
    assert "unexpected_keys=['x']" in str(model.load_state_dict({"x": 1}, strict=False))
    assert model.type(anygrad.DoubleTensor)[0].weight.dtype is anygrad.float64
    x = anygrad.detach(model[0].weight).cpu()
    assert x.is_cpu and x.get_device() == -1 and not x.requires_grad


def test_parameters_round_trip_through_vector():
    model = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(anygrad.arange(6.0), model.parameters())
    with pytest.raises(ValueError, match="hold 6 values"):
        nn.utils.vector_to_parameters(anygrad.zeros(5), model.parameters())
    assert model.bias.tolist() == [4, 5]
    assert nn.utils.parameters_to_vector(model.parameters()).tolist() == list(range(6))


@eager_and_compiled
def test_l0_norm_has_zero_gradient(mode):
    def compute_l0_norm_and_grad(x):
        total = x.norm(0)
        return total.detach(), *anygrad.autograd.grad(total, x, only_inputs=True)

    total, grad = mode(compute_l0_norm_and_grad)(
        anygrad.tensor([0, -0.5, math.inf, math.nan], requires_grad=True)
    )
    assert total.item() == 3 and grad.tolist() == [0] * 4


@eager_and_compiled
def test_spectral_norm_divides_by_the_largest_singular_value(mode):
    layer = copy.deepcopy(nn.utils.spectral_norm(nn.Linear(2, 2, False), n_power_iterations=5))
    layer.weight.data.copy_(anygrad.tensor([[10.0, 0], [0, 1]]))

    def compute_output_and_grad(x):
        y = layer(x) + layer(x)
        return y.detach(), *anygrad.autograd.grad(y[1], layer.weight_orig)

    y, grad = mode(compute_output_and_grad)(anygrad.ones(2))
    np.testing.assert_allclose(to_numpy(y), [2, 0.2], atol=1e-6)
    np.testing.assert_allclose(to_numpy(grad), [[-0.02, 0], [0.2, 0.2]], atol=1e-6)


def test_spectral_norm_matches_pytorch():
    torch = pytest.importorskip("torch")
    layer, torch_layer = (n.utils.spectral_norm(n.ConvTranspose1d(2, 3, 2)) for n in (nn, torch.nn))
    layer.load_state_dict({key: value.numpy() for key, value in torch_layer.state_dict().items()})
    for training in (True, True, False):
        expected = torch_layer.train(training)(torch.ones(1, 2, 3)).tolist()
        result = layer.train(training)(anygrad.ones(1, 2, 3))
        np.testing.assert_allclose(to_numpy(result), expected, atol=1e-5)


def test_distributions_match_pytorch():
    def compute_values_and_grads(library):
        d, x = library.distributions, library.tensor([[0.5, 1, 2], [3, 0.1, 1]], requires_grad=True)
        normal, by_probs, by_logits = d.Normal(x, x[0]), d.Categorical(x), d.Categorical(logits=x)
        results = [normal.log_prob(x * 2), d.kl_divergence(normal, d.Normal(0, 1))]
        results += [by_probs.log_prob(library.tensor([[2], [0]])), normal.entropy()]
        results += [by_logits.entropy(), d.kl_divergence(by_probs, by_logits)]
        flat = library.cat([result.flatten() for result in results])
        return flat.tolist() + library.autograd.grad(flat.sum(), x)[0].flatten().tolist()

    np.testing.assert_allclose(
        compute_values_and_grads(anygrad),
        compute_values_and_grads(pytest.importorskip("torch")),
        1e-5,
        1e-6,
    )


def test_sample_statistics_match_distribution():
    loc = anygrad.tensor([1.0, -2], requires_grad=True)
    samples = Normal(loc, 0.5).rsample((4000,))
    np.testing.assert_allclose(to_numpy(samples.mean(0)), [1, -2], atol=0.03)
    np.testing.assert_allclose(to_numpy(samples.std(0)), 0.5, atol=0.03)
    assert samples.requires_grad and not Normal(loc, 1).sample().requires_grad
    policy = Categorical(logits=anygrad.tensor([[0, -math.inf, 0], [-math.inf, 0, -math.inf]]))
    frequencies = nn.functional.one_hot(policy.sample((4000,)), 3).float().mean(0)
    np.testing.assert_allclose(to_numpy(frequencies), [[0.5, 0, 0.5], [0, 1, 0]], atol=0.03)
    assert policy.entropy().tolist() == pytest.approx([math.log(2), 0])
    assert kl_divergence(policy, policy).tolist() == [0, 0]


def test_distributions_reject_invalid_arguments():
    with pytest.raises(ValueError, match="positive scale"):
        Normal(0, 0)
    with pytest.raises(ValueError, match="0 or more"):
        Categorical(anygrad.tensor([2.0, -1]))
    with pytest.raises(IndexError):
        Categorical(anygrad.ones(2)).log_prob(anygrad.tensor(-1))
