"""Third-party array API code runs on tensors, and DLPack import and export work."""

import numpy as np
import pytest
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import array_api, func

DATA = np.array([[3.0, -1.0, 3.0], [0.5, 2.0, -4.0]])
CALLS = [
    lambda xp, x: [xp.arange(2, 0), xp.arange(5, step=2), xp.linspace(0, 1, 4, endpoint=False)],
    lambda xp, x: [xp.eye(2, 3, k=1), xp.zeros(shape=2), xp.ones((1, 2)), xp.full((2,), 7)],
    lambda xp, x: [xp.empty((0, 2)), xp.full_like(x, 2), *xp.meshgrid(x[0], x[1, :2])],
    lambda xp, x: [xp.tril(x, k=1), xp.triu(x, k=1), xp.astype(x, xp.int32), xp.equal(x, 3)],
    lambda xp, x: [xp.bitwise_invert(x > 0), xp.positive(x), xp.sign(x * xp.nan), xp.real(x)],
    lambda xp, x: [xp.clip(x), xp.clip(x, max=1), xp.maximum(x, 0), xp.where(x > 0, x, 0)],
    lambda xp, x: [xp.pow(2, x), xp.take(x, xp.asarray([-1, 0]), axis=1)],
    lambda xp, x: [xp.take_along_axis(x, xp.asarray([[-1], [0]]), axis=-1), xp.matrix_transpose(x)],
    lambda xp, x: [xp.tensordot(x, x, axes=([0], [0])), xp.vecdot(x, x, axis=-2)],
    lambda xp, x: [*xp.broadcast_arrays(x, x[0]), xp.broadcast_to(x, shape=(2, 2, 3))],
    lambda xp, x: [xp.stack([x, x], axis=1), xp.concat([x, x], axis=None)],
    lambda xp, x: [xp.concat([x, x], axis=-1), *xp.unstack(x, axis=1), xp.expand_dims(x, axis=-1)],
    lambda xp, x: [xp.squeeze(x[:1], axis=0), xp.flip(x), xp.permute_dims(x, (1, 0))],
    lambda xp, x: [xp.repeat(x, 2), xp.tile(x, (2,)), xp.reshape(x, (-1,), copy=True)],
    lambda xp, x: [xp.moveaxis(x, 0, 1), xp.roll(x, 1), xp.roll(x, 1, axis=(0, 1))],
    lambda xp, x: [*xp.nonzero(x > 0), xp.count_nonzero(x > 0, axis=1), *xp.unique_all(x)],
    lambda xp, x: [*xp.unique_counts(x), *xp.unique_inverse(x), xp.unique_values(x[:1, :1])],
    lambda xp, x: [xp.sort(x, axis=0), xp.argsort(x)],
    lambda xp, x: [xp.searchsorted(xp.sort(x[1]), x[0], side="right"), xp.sum(x, axis=())],
    lambda xp, x: [xp.max(x, axis=1), xp.min(x), xp.mean(x, axis=0, keepdims=True)],
    lambda xp, x: [xp.prod(x, axis=(0, -1)), xp.prod(x), xp.var(x)],
    lambda xp, x: [xp.std(x, axis=1, correction=1), xp.all(x > 0, axis=0), xp.any(x > 0)],
    lambda xp, x: [xp.argmax(x, axis=1, keepdims=True), xp.argmin(x)],
    lambda xp, x: [xp.cumulative_sum(x, axis=1, include_initial=True), xp.cumulative_prod(x[0])],
    lambda xp, x: [xp.diff(x, axis=0)],
    lambda xp, x: [xp.linalg.inv(x @ x.mT), xp.linalg.cholesky(x @ x.mT, upper=True)],
    lambda xp, x: [*xp.linalg.slogdet(x @ x.mT), xp.linalg.vector_norm(x, axis=1, ord=1)],
    lambda xp, x: [xp.linalg.matrix_norm(x, keepdims=True), xp.linalg.trace(x, offset=1)],
    lambda xp, x: [xp.linalg.diagonal(x), xp.linalg.cross(x, x + 1, axis=-1)],
    lambda xp, x: [xp.linalg.svdvals(x), xp.linalg.pinv(x), xp.linalg.outer(x[0], x[1])],
    lambda xp, x: [xp.linalg.matrix_rank(x)],
]


@pytest.mark.parametrize("calls", CALLS)
def test_functions_match_numpy(calls):
    x = anygrad.tensor(DATA)
    results = calls(x.__array_namespace__(), x)
    for actual, expected in zip(results, calls(np, DATA), strict=True):
        assert actual.shape == expected.shape and to_numpy(actual).dtype.kind == expected.dtype.kind
        np.testing.assert_allclose(to_numpy(actual), expected, 1e-7, 1e-12)


def test_inspection_functions_report_dtypes_and_devices():
    xp, x = array_api, anygrad.ones(1)
    assert (xp.finfo(x).eps, xp.finfo(x).dtype, xp.iinfo(xp.int8).max) == (2**-23, x.dtype, 127)
    assert xp.isdtype(x.dtype, ("bool", "real floating")) and not xp.isdtype(xp.bool, "numeric")
    assert xp.result_type(xp.int8, xp.uint8, 1) is xp.int16
    assert xp.can_cast(x, xp.float64) and not xp.can_cast(xp.float64, xp.float32)
    info = xp.__array_namespace_info__()
    assert info.default_device() == x.device and list(info.dtypes(kind="bool")) == ["bool"]
    assert x.to_device(x.device) is x and xp.asarray(x, copy=False) is x
    with pytest.raises(ValueError, match="api_version"):
        x.__array_namespace__(api_version="1999.12")


def test_array_api_extra_functions_are_differentiable():
    xpx = pytest.importorskip("array_api_extra")
    x = anygrad.tensor(DATA, requires_grad=True)
    xpx.cov(x)[0, 0].backward()
    np.testing.assert_allclose(to_numpy(x.grad), [DATA[0] - DATA[0].mean(), [0, 0, 0]])
    assert anygrad.autograd.gradcheck(lambda x: xpx.kron(xpx.pad(x, 1), xpx.sinc(x[:1])), x)


@eager_and_compiled
def test_einops_functions_are_differentiable(mode):
    einops = pytest.importorskip("einops.array_api")

    def sum_column_maxima(x):
        return einops.reduce(einops.rearrange(x, "a b -> b a"), "b a -> b", "max").sum()

    assert mode(func.grad(sum_column_maxima))(anygrad.tensor(DATA)).tolist() == [
        [1, 0, 1],
        [0, 1, 0],
    ]


@pytest.mark.backends("numpy", "cupy")
def test_dlpack_import_and_export_share_memory():
    x = anygrad.zeros(2, 3)
    x.backend.xp.from_dlpack(x[:, 1])[0] = 1
    array_api.from_dlpack(x.array)[1, 2] = 2
    array_api.from_dlpack(x, copy=True).fill_(9)
    assert x.tolist() == [[0, 1, 0], [0, 0, 2]]
    with pytest.raises(BufferError, match="detach"):
        x.requires_grad_().__dlpack__()


def test_from_dlpack_copies_a_read_only_array():
    array = np.broadcast_to(np.float32(1), (2,))
    assert array_api.from_dlpack(array).add_(1).tolist() == [2, 2]
    with pytest.raises(BufferError, match="copy=False"):
        array_api.from_dlpack(array, copy=False)


@pytest.mark.backends("numpy")
def test_dlpack_shares_memory_with_pytorch():
    torch = pytest.importorskip("torch")
    torch_tensor = torch.zeros(2)
    torch.from_dlpack(array_api.from_dlpack(torch_tensor).add_(1)).mul_(3)
    assert torch_tensor.tolist() == [3, 3]


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("key", [np.s_[::-1], np.s_[:, ::-2], np.s_[0::-1]], ids=str)
def test_dlpack_exports_negative_strides_as_a_copy(key):
    torch = pytest.importorskip("torch")
    x = anygrad.from_numpy(DATA.copy()[key])
    assert torch.from_dlpack(x).tolist() == DATA[key].tolist()
    with pytest.raises(BufferError, match="negative strides"):
        x.__dlpack__(copy=False)


@pytest.mark.backends("numpy")
def test_dlpack_shares_bfloat16_with_pytorch():
    torch = pytest.importorskip("torch")
    source = torch.tensor([[1.5, -2.0], [3.0, 2.0**100]], dtype=torch.bfloat16)
    imported = anygrad.from_dlpack(source.T).mul_(2)
    assert imported.dtype is anygrad.bfloat16 and source[0].tolist() == [3, -4]
    for exported in (torch.from_dlpack(imported), torch.from_dlpack(imported.__dlpack__())):
        assert exported.dtype is torch.bfloat16 and exported.data_ptr() == source.data_ptr()
        assert exported.tolist() == source.T.tolist()


@pytest.mark.backends("numpy", "cupy")
def test_dlpack_round_trip_shares_bfloat16_memory():
    x = anygrad.tensor([1.5, 2.0]).bfloat16()
    anygrad.from_dlpack(x[1]).add_(1)
    assert x.tolist() == [1.5, 3]


@eager_and_compiled
@pytest.mark.parametrize(
    "name", ["add", "multiply", "maximum", "floor_divide", "remainder", "bitwise_or", "less"]
)
def test_0d_array_participates_in_promotion(mode, name):
    pair = np.array([3, 200], np.uint8), np.array(256)
    function = mode(lambda a, b: [getattr(array_api, name)(*x) for x in ((a, b), (b, a))])
    for actual, operands in zip(
        function(*map(anygrad.tensor, pair)), (pair, pair[::-1]), strict=True
    ):
        np.testing.assert_array_equal(to_numpy(actual), getattr(np, name)(*operands), strict=True)


def test_result_dtypes_follow_the_standard():
    xp, x = array_api, anygrad.ones(3, 3)
    byte_tensor, double = x.byte(), anygrad.tensor(0.5).double()
    assert xp.where(x > 0, x, double).dtype is xp.hypot(x, double).dtype is xp.float64
    assert (
        xp.matmul(x, x.double()).dtype is xp.linalg.outer(x[0], x[0].double()).dtype is xp.float64
    )
    assert xp.tensordot(byte_tensor, x.char()).dtype is xp.int16
    assert (
        xp.vecdot(byte_tensor, byte_tensor).dtype
        is xp.linalg.vecdot(byte_tensor, byte_tensor).dtype
        is xp.uint8
    )
    assert xp.clip(byte_tensor, x.long(), 300).dtype is xp.uint8
    assert "float16" not in xp.__array_namespace_info__().dtypes()


@eager_and_compiled
@pytest.mark.parametrize("function", [array_api.var, array_api.std])
def test_variance_without_degrees_of_freedom_is_nan(mode, function):
    actual = mode(lambda x: [function(x, axis=1, correction=n) for n in (2, 3, 4)])
    assert [x.isnan().tolist() for x in actual(anygrad.tensor(DATA))] == [
        [False] * 2, [True] * 2, [True] * 2
    ]  # fmt: skip


@eager_and_compiled
def test_cross_broadcasts_and_solve_treats_2d_rhs_as_a_matrix(mode):
    matrices, columns = np.stack([DATA @ DATA.T, np.eye(2)]), DATA[:, :2]
    for name, operands in {"cross": (DATA, DATA[0] + 1), "solve": (matrices, columns)}.items():
        function = getattr(array_api.linalg, name)
        actual = (mode(function) if name == "cross" else function)(*map(anygrad.tensor, operands))
        np.testing.assert_allclose(
            to_numpy(actual), getattr(np.linalg, name)(*operands), strict=True
        )


def test_floor_divide_of_infinities_follows_the_standard():
    actual = array_api.floor_divide(anygrad.tensor([np.inf, -1, 7]), anygrad.tensor([2, np.inf, 2]))
    assert actual.tolist() == [np.inf, 0, 3]
    assert array_api.floor_divide(-1, anygrad.tensor([np.inf])).tolist() == [0]


def test_nonzero_rejects_a_0d_array():
    with pytest.raises(ValueError, match="0-d"):
        array_api.nonzero(anygrad.tensor(1))
