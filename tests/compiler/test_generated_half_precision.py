"""float16 and bfloat16 in the CPU's generated code."""

import numpy as np
import pytest
from compiler.compile_helpers import get_explanation
from support import COMPILE_WARMUP_CALL_COUNT, to_numpy

import anygrad
from anygrad import nn
from anygrad.nn import functional as F

pytestmark = pytest.mark.backends("numpy")


@pytest.fixture(params=["float16", "bfloat16"])
def half_dtype(request):
    if request.param == "bfloat16":
        pytest.importorskip("ml_dtypes", minversion="0.7")
    return getattr(anygrad, request.param)


def call_generated_code(function, *args):
    compiled = anygrad.compile(function, fullgraph=True)
    result = [compiled(*args) for _ in range(COMPILE_WARMUP_CALL_COUNT)][-1]
    explanation = get_explanation(compiled)
    assert "native loop" in explanation and "interpreter" not in explanation
    return result


def assert_same_values(actual, expected):
    assert actual.dtype is expected.dtype
    actual, expected = to_numpy(actual.double()), to_numpy(expected.double())
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def make_all_values(dtype):
    anygrad.zeros(1, dtype=dtype)  # Registers bfloat16 with NumPy.
    return anygrad.tensor(np.arange(2**16, dtype=np.uint16).view(dtype.name))


def test_every_bit_pattern_upcasts_exactly(half_dtype):
    x = make_all_values(half_dtype)
    assert_same_values(call_generated_code(lambda x: x.float(), x), x.float())


@pytest.mark.parametrize("source_dtype", ["float32", "float64"])
def test_downcast_rounds_to_nearest_even(half_dtype, source_dtype):
    values = to_numpy(make_all_values(half_dtype).double())
    with np.errstate(all="ignore"):
        ties = np.append((values[1:] + values[:-1]) / 2, [65520, 1e30]).astype(source_dtype)
        neighbors = [np.nextafter(ties, limit) for limit in (-np.inf, np.inf)]
        x = anygrad.tensor(np.concatenate([values.astype(source_dtype), ties, *neighbors]))
    assert_same_values(call_generated_code(lambda x: x.to(half_dtype), x), x.to(half_dtype))


def test_erf_rounds_once_in_eager_mode(half_dtype):
    x = make_all_values(half_dtype)
    assert_same_values(x.erf(), x.float().erf().to(half_dtype))


@pytest.mark.parametrize("function", [anygrad.logaddexp, anygrad.logaddexp2])
def test_logaddexp_keeps_the_dtype(half_dtype, function):
    x = anygrad.ones(3, dtype=half_dtype)
    assert function(x, x).dtype is call_generated_code(function, x, x).dtype is half_dtype


def test_each_op_rounds_as_in_eager_mode(half_dtype):
    def compute_outputs(x, y):
        return [
            (x * y + 0.1 - y) / (y.abs() + 1), x * 7e4, x.amax(0), x.argmax(1), x.clamp(-1, 1),
            x.where(y > 0, -np.inf), x.round(), (x % y).abs(), x.long(), x.bool(), x.half(),
            x.long().to(half_dtype), anygrad.cat([x, y]).T, x.T[1:].sort().values, x.signbit(),
            x.round() @ y.round().T, x.round().unfold(1, 3, 2).sum(1),
        ]  # fmt: skip

    x, y = (anygrad.randn(2, 37, 19) * 3).to(half_dtype)
    results = call_generated_code(compute_outputs, x, y)
    for actual, expected in zip(results, compute_outputs(x, y), strict=True):
        assert_same_values(actual, expected)


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_training_step_is_close_to_eager(half_dtype, uses_autocast):
    def train_model(run_step):
        anygrad.manual_seed(0)
        dtype = anygrad.float32 if uses_autocast else half_dtype
        model = nn.Sequential(
            nn.Embedding(7, 6), nn.Conv1d(5, 4, 3), nn.ReLU(), nn.LayerNorm(4), nn.Flatten(),
            nn.Linear(16, 3),
        ).to(dtype)  # fmt: skip
        optimizer = anygrad.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

        def train_step(tokens, labels):
            optimizer.zero_grad()
            with anygrad.autocast("cpu", half_dtype, uses_autocast):
                loss = F.cross_entropy(model(tokens), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        run_step(train_step, anygrad.randint(7, (9, 5)), anygrad.randint(3, (9,)))
        return anygrad.cat([x.detach().float().flatten() for x in model.parameters()])

    expected = train_model(
        lambda step, *args: [step(*args) for _ in range(COMPILE_WARMUP_CALL_COUNT)]
    )
    error = (train_model(call_generated_code) - expected).norm()
    assert error < 2 * anygrad.finfo(half_dtype).eps * expected.norm()
