"""`optim.swa_utils`, against PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anygrad
from anygrad.optim import swa_utils

BATCHES = np.random.default_rng(0).normal(size=(6, 5, 3))


def train_averaged_model(library, utils, options, wrap):
    nn = library.nn
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3)).double()
    model[0].load_state_dict({"weight": library.tensor(BATCHES[0, :3])})
    optimizer = library.optim.SGD(model.parameters(), lr=0.1)
    average, scheduler = utils.AveragedModel(model, **options), utils.SWALR(optimizer, 0.01, 4)

    def run_step(x):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
        average.update_parameters(model)
        scheduler.step()

    run_step, batches = wrap(run_step), [library.tensor(x) for x in BATCHES]
    for x in batches:
        run_step(x)
    state = {name: np.array(x.numpy()) for name, x in average.state_dict().items()}
    utils.update_bn([[x, None] for x in batches], average)
    return state | {"output": average.eval()(batches[0]).detach().numpy()}


@pytest.mark.parametrize(
    "options",
    [
        lambda utils: {},
        lambda utils: {"avg_fn": utils.get_ema_avg_fn(0.8)},
        lambda utils: {"multi_avg_fn": utils.get_ema_multi_avg_fn(0.8), "use_buffers": True},
    ],
    ids=["swa", "ema", "buffers"],
)
def test_averages_match_pytorch(options):
    torch = pytest.importorskip("torch")
    torch_utils = torch.optim.swa_utils
    expected = train_averaged_model(
        torch, torch_utils, options(torch_utils), lambda run_step: run_step
    )
    actual = train_averaged_model(
        anygrad, swa_utils, options(swa_utils), anygrad.compile(fullgraph=True)
    )
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert_allclose(actual[name], value, atol=1e-7, err_msg=name)


def test_update_parameters_rejects_a_different_model():
    average = swa_utils.AveragedModel(anygrad.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="do not match those of the averaged model"):
        average.update_parameters(anygrad.nn.Linear(2, 1))
