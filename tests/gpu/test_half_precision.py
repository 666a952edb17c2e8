"""float16 and bfloat16 in eager mode, in the interpreter fallback and in generated GPU kernels."""

import io
import subprocess
import sys

import numpy as np
import pytest
from gpu.nvrtc import assert_compiles
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad import nn
from anygrad.nn import functional as F
from anygrad.ops import autocast_policy
from anygrad_cupy.codegen.gemm import Gemm
from anygrad_cupy.codegen.preamble import NVRTC_OPTIONS, PREAMBLE

pytestmark = pytest.mark.backends("numpy", "cupy")


@pytest.fixture(params=["float16", "bfloat16"])
def half_dtype(request):
    if request.param == "bfloat16":
        pytest.importorskip("ml_dtypes", minversion="0.7")
    return getattr(anygrad, request.param)


@pytest.fixture
def executables(executables, monkeypatch):
    """On numpy, return the emulated GPU's executables, and apply the GPU's autocast policy."""
    if executables is not None:
        monkeypatch.setattr(autocast_policy, "FLOAT32_AUTOCAST_DEVICES", {"cpu"})
    return executables


def get_device_type():
    return anygrad.get_default_device().type


def test_importing_loads_no_ml_dtypes():
    script = f"import sys; sys.path[:0] = {sys.path}; import anygrad; print(*sys.modules)"
    assert "ml_dtypes" not in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_bfloat16_supports_rounding_promotion_and_serialization():
    pytest.importorskip("ml_dtypes", minversion="0.7")
    x = anygrad.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1e38], dtype=anygrad.bfloat16)
    assert x[:2].tolist() == [1, 1 + 2**-6]
    assert x.isfinite().all()
    assert anygrad.finfo(x.dtype).eps == 2**-7
    assert (x + x.half()).dtype is anygrad.float32
    assert anygrad.tensor(x.numpy()).dtype is anygrad.bfloat16
    assert "bfloat16" in repr(x)
    assert anygrad.rand(4000, dtype=x.dtype).max() < 1
    anygrad.save(x, file := io.BytesIO())
    loaded = anygrad.load(io.BytesIO(file.getvalue()))
    assert loaded.dtype is x.dtype and loaded.equal(x)


def test_half_precision_sums_accumulate_in_float32(half_dtype):
    x = anygrad.ones(4096, 2, dtype=half_dtype)
    layer, table = nn.Linear(2, 1).to(half_dtype), nn.Embedding(1, 2).to(half_dtype)
    layer(x).sum().backward()
    table(anygrad.zeros(1024, dtype=anygrad.long)).sum().backward()
    assert x.sum(0).tolist() == layer.weight.grad[0].tolist() == [4096, 4096]
    assert layer.bias.grad.item() == 4096
    assert table.weight.grad.tolist() == [[1024, 1024]]


@pytest.mark.parametrize(
    "expand",
    [
        lambda x: x[:1] + anygrad.zeros_like(x),
        lambda x: x[anygrad.zeros(len(x), dtype=anygrad.long)],
        lambda x: x.roll(399, 0).unfold(0, 400, 1),
    ],
    ids=["broadcast", "gather", "windows"],
)
def test_accumulated_gradient_is_rounded_once(half_dtype, expand):
    x = anygrad.zeros(800, 2, dtype=half_dtype, requires_grad=True)
    output_grad = anygrad.full_like(y := expand(x), 0.97)
    count = 400 if y.ndim == 3 else 800
    expected = anygrad.tensor(count * output_grad.flatten()[0].item(), dtype=half_dtype)
    assert anygrad.autograd.grad(y, x, output_grad)[0][0, 0] == expected


@pytest.mark.parametrize("class_name", ["RNNCell", "GRUCell", "LSTMCell", "RNN", "GRU", "LSTM"])
def test_rnn_under_autocast_accepts_a_state_of_another_dtype(half_dtype, class_name):
    layer, inputs = getattr(nn, class_name)(3, 4), anygrad.randn(4, 2, 3)

    def compute_last_output(dtypes):
        state = None
        for x, dtype in zip(inputs, dtypes, strict=True):
            result = layer(x.to(dtype), state)
            state = result if "Cell" in class_name else result[1]
        return to_numpy((result[0] if type(result) is tuple else result).float())

    expected = compute_last_output([anygrad.float32] * 4)
    with anygrad.autocast(get_device_type(), half_dtype):
        actual = compute_last_output(
            [anygrad.float32, anygrad.float32, half_dtype, anygrad.float32]
        )
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_kernels_round_after_each_op(half_dtype, executables):
    def compute_outputs(x, y):
        arithmetic = (x * y + 0.1 - y) / (y.abs() + 1)
        selections = [
            x.amax(0),
            x.argmax(1),
            x.clamp(-1, 1),
            x.where(y > 0, -np.inf),
            x.round(),
            x % y,
        ]
        casts = [x.long(), x.bool(), x.double(), x.to(anygrad.float16), x.long().to(half_dtype)]
        return [arithmetic, x * 7e4, *selections, *casts, anygrad.cat([x, y]).T]

    x, y = (anygrad.randn(2, 37, 19) * 3).to(half_dtype)
    for actual, expected in zip(
        compile_with_warmup(compute_outputs)(x, y), compute_outputs(x, y), strict=True
    ):
        assert actual.dtype is expected.dtype
        np.testing.assert_array_equal(to_numpy(actual.double()), to_numpy(expected.double()))
    assert executables is None or len(executables) == 1


class MixedLayerModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.conv, self.batch_norm = nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.lstm, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 5)

    def forward(self, tokens):
        x = F.gelu(self.batch_norm(self.conv(self.table(tokens).mT))).mT
        x = self.norm(x + self.attention(x, x, x)[0])
        return self.head(self.lstm(F.scaled_dot_product_attention(x, x, x))[0].mean(1))


def test_autocast_model_is_close_to_float32_in_eager_and_compiled(half_dtype, executables):
    model, tokens, labels = MixedLayerModel(), anygrad.randint(11, (6, 3)), anygrad.randint(5, (6,))

    def compute_loss_and_grads(enabled):
        with anygrad.autocast(get_device_type(), half_dtype, enabled):
            logits = model(tokens)
            loss = F.cross_entropy(logits, labels)
        grads = anygrad.autograd.grad(loss, list(model.parameters()))
        return logits, loss, anygrad.cat([grad.flatten() for grad in grads])

    reference = compute_loss_and_grads(False)
    eager = compute_loss_and_grads(True)
    compiled = compile_with_warmup(compute_loss_and_grads)(True)
    assert [x.dtype for x in compiled] == [half_dtype, anygrad.float32, anygrad.float32]
    for expected, *results in zip(reference, eager, compiled, strict=True):
        for actual in results:
            assert (
                0 < (actual - expected).norm() < 8 * anygrad.finfo(half_dtype).eps * expected.norm()
            )
    if executables is not None:
        (executable,) = executables
        sources = executable.launch_plan.sources.values()
        assert_compiles("\n".join([PREAMBLE, *sources]), NVRTC_OPTIONS, ["sm_90"])


def test_large_half_precision_matmul_uses_cublas(half_dtype, executables):
    a, b = anygrad.randint(-2, 3, (2, 2, 256, 128)).to(half_dtype)
    actual = compile_with_warmup(lambda a, b: a @ b.mT)(a, b)
    assert actual.equal((a.float() @ b.float().mT).to(half_dtype))
    assert executables is None or Gemm in map(type, executables[0].launch_plan.launches)


def test_autocast_selects_the_result_dtype_per_op(half_dtype, executables):
    x, w = anygrad.randn(2, 3, 3)
    float32 = anygrad.float32
    with anygrad.autocast(get_device_type(), half_dtype):
        y = x @ w
        half_results = [
            y,
            F.linear(y, w, x[0]),
            x.addmm(y, w),
            anygrad.einsum("ij,jk", x, w),
            y.relu(),
        ]
        assert {z.dtype for z in half_results} == {half_dtype}
        float32_results = [
            y.exp(),
            y**2,
            y.sum(),
            y.softmax(1),
            F.layer_norm(y, 3),
            F.mse_loss(y, y),
        ]
        assert {z.dtype for z in [*float32_results, y + x, x.cross(w, 1)]} == {float32}
        assert y.sum(dtype=half_dtype).dtype is half_dtype
        assert (x.double() @ w.double()).dtype is anygrad.float64
        assert (
            anygrad.is_autocast_enabled(get_device_type())
            and anygrad.get_autocast_dtype(get_device_type()) is half_dtype
        )
        with anygrad.autocast(get_device_type(), enabled=False):
            assert (x @ w).dtype is float32
        assert (x @ w).dtype is half_dtype
    with anygrad.autocast("cuda" if get_device_type() == "cpu" else "cpu", half_dtype):
        assert (x @ w).dtype is float32 and y.exp().dtype is half_dtype


@pytest.mark.backends("numpy")
def test_cpu_autocast_dtypes_match_pytorch():
    torch = pytest.importorskip("torch")
    pytest.importorskip("ml_dtypes", minversion="0.7")

    def get_result_dtypes(lib):
        x, functional = lib.ones(3, 3), lib.nn.functional
        with lib.autocast("cpu"):
            y = x @ x
            results = [
                y, y.exp(), y.sum(), y.softmax(1), y + x, functional.layer_norm(y, (3,)),
                functional.mse_loss(y, y), functional.cross_entropy(y, x[0].long()),
                functional.conv1d(x, x[..., None], x[0]), lib.cat([x, y]),
                functional.scaled_dot_product_attention(x, y, x),
            ]  # fmt: skip
        return [str(result.dtype).split(".")[1] for result in results]

    assert get_result_dtypes(anygrad) == get_result_dtypes(torch)


def test_autocast_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="'cuda' or 'cpu'"):
        anygrad.autocast("cuda:0")
    with pytest.raises(TypeError, match="float16, bfloat16"):
        anygrad.autocast("cpu", anygrad.int8)
