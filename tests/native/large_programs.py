"""Seeded random programs, large enough to cover every way of tiling and parallelizing a kernel.

Each program factory takes a random generator, and returns a function and one factory for each of
its arguments. An argument factory takes a dtype, and returns a tensor with a random layout.
"""

import numpy as np

import anygrad
from anygrad.nn import functional as F

SIZES = (1, 2, 3, 7, 16, 17, 31, 33, 64, 65, 100, 129, 256, 300, 515)
K_SIZES = (*SIZES, 1536, 1537, 2048, 3073, 4000)


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def make_tensor_factory(rng, shape, density=1.0):
    """Return a factory of tensors with permuted, strided, flipped or broadcast axes, NaN-padded."""
    order = rng.permutation(len(shape))
    steps = [choose_option(rng, (1, 1, 1, 1, 1, 1, 1, 2, -1)) for _ in shape]
    padding, broadcast_axis = choose_option(rng, (0, 0, 3)), rng.integers(12 * len(shape))
    sizes = [1 if axis == broadcast_axis else size for axis, size in enumerate(shape)]
    base = np.full([sizes[axis] * abs(steps[axis]) + padding for axis in order], np.nan)
    values = rng.normal(size=sizes).astype(np.float32) * (rng.random(sizes) < density)

    def make_tensor(dtype):
        array = base.astype(dtype).transpose(np.argsort(order))
        array = array[tuple(slice(None, None, s) for s in steps)][tuple(map(slice, sizes))]
        array[...] = values
        return anygrad.from_numpy(array).expand(shape)

    return make_tensor


def wrap_with_gradients(function):
    def compute_value_and_grads(*args):
        leaves = [x.detach().requires_grad_() for x in args]
        result = function(*leaves)
        return [result.detach(), *anygrad.autograd.grad(result.square().sum(), leaves)]

    return compute_value_and_grads


def make_matmul_program(rng):
    row_count = choose_option(rng, SIZES)
    k_size = choose_option(rng, K_SIZES)
    column_count = choose_option(rng, SIZES)
    batches = choose_option(
        rng, [((), ())] * 4 + [((3,), (3,)), ((2,), ()), ((), (2,)), ((2, 1), (2,))]
    )
    shapes = (*batches[0], row_count, k_size), (*batches[1], k_size, column_count)
    return wrap_with_gradients(anygrad.matmul), [
        make_tensor_factory(rng, shape) for shape in shapes
    ]


def make_sparse_matmul_program(rng):
    row_count, length = choose_option(
        rng, [(70, 1031), (300, 256), (2000, 33), (1, 9000), (9000, 2)]
    )
    width = max(choose_option(rng, SIZES[:12]), 2**20 // (row_count * length) + 1)

    def compute_matmuls(x, right, left):
        return [x @ right, right.T @ x.T, left @ x, x.T @ left.T, (x @ right).T @ x, x[1:] @ right]

    x = make_tensor_factory(rng, (row_count, length), choose_option(rng, (0.0, 0.01, 0.05)))
    return compute_matmuls, [
        x,
        make_tensor_factory(rng, (length, width)),
        make_tensor_factory(rng, (width, row_count)),
    ]


def make_convolution_program(rng):
    rank, groups = choose_option(rng, (1, 2, 2, 3)), choose_option(rng, (1, 1, 1, 2))
    kernel, dilation, stride, padding = (
        [choose_option(rng, options) for _ in range(rank)]
        for options in ((1, 2, 3, 3, 5), (1, 1, 2), choose_option(rng, [(1,), (1, 2)]), (0, 1, 2))
    )
    extra_sizes = rng.integers((300, 24, 7)[rank - 1], size=rank)
    sizes = [
        int(d * (k - 1) + 1 + n) for k, d, n in zip(kernel, dilation, extra_sizes, strict=True)
    ]
    in_channels, out_channels = (choose_option(rng, (1, 2, 3, 5, 16, 33, 70)) for _ in range(2))
    batch, convolve = choose_option(rng, [(), (1,), (2,), (7,)]), getattr(F, f"conv{rank}d")
    shapes = (*batch, in_channels * groups, *sizes), (out_channels * groups, in_channels, *kernel)
    return (
        wrap_with_gradients(lambda x, w: convolve(x, w, None, stride, padding, dilation, groups)),
        [make_tensor_factory(rng, shape) for shape in shapes],
    )


def make_shared_im2col_program(rng):
    size = choose_option(rng, (3, 8, 40))
    step = choose_option(rng, (1, 2))
    channels = choose_option(rng, (2, 3, 17))

    def compute_outputs(x, w):
        windows = x.unfold(1, size, step)
        matrix = windows.reshape(-1, channels * size)
        return matrix @ w + matrix.flip(0) @ w + windows.mean() + (matrix.T @ matrix).mean()

    shapes = (
        (choose_option(rng, (1, 4)), choose_option(rng, (65, 700)), channels),
        (channels * size, 19),
    )
    return wrap_with_gradients(compute_outputs), [
        make_tensor_factory(rng, shape) for shape in shapes
    ]


def make_reduction_program(rng):
    shape = choose_option(rng, [(70_001,), (2**17, 2), (3, 50_000), (33, 65, 67), (6, 4, 96, 96)])
    axes = tuple(a for a in range(len(shape)) if rng.random() < 0.6) or (0,)

    def compute_outputs(x, y):
        concatenated = anygrad.cat([x * y, y, x.exp()], axes[0])
        centred = concatenated - concatenated.mean(axes, keepdim=True)
        return [centred, x.amax(axes), x.argmin(axes[0]), (x > y).sum(axes), (x * x).sum(axes)]

    return compute_outputs, [make_tensor_factory(rng, shape) for _ in range(2)]


def make_slice_write_program(rng):
    row_count, column_count = choose_option(rng, SIZES[3:]), choose_option(rng, SIZES[3:])
    operations = rng.integers(0, (5, row_count, row_count, column_count), (12, 4)).tolist()

    def compute_outputs(x, y):
        buffer, reads = x * 2, []
        for opcode, row, source_row, column in operations:
            if opcode == 0:
                buffer[row] = y[source_row]
            elif opcode == 1:
                buffer[:, column] += y[:, column]
            elif opcode == 2:
                buffer[row] = buffer[source_row].flip(0) * 0.5
            elif opcode == 3:
                reads.append(buffer[row] + 1)
            else:
                reads.append(buffer[:3] @ buffer.T)
        return [buffer, *reads]

    return compute_outputs, [make_tensor_factory(rng, (row_count, column_count)) for _ in range(2)]


PROGRAM_FACTORIES = (
    make_matmul_program,
    make_sparse_matmul_program,
    make_convolution_program,
    make_shared_im2col_program,
    make_reduction_program,
    make_slice_write_program,
)


def assert_program_matches_eager(make_program, seed):
    """Assert that the compiled program matches eager execution in float64."""
    rng = np.random.default_rng(seed)
    function, tensor_factories = make_program(rng)
    dtype, tolerance = choose_option(
        rng, [(np.float32, 2e-5), (np.float32, 2e-5), (np.float64, 1e-12)]
    )
    args = [make_array(dtype) for make_array in tensor_factories]
    step = anygrad.compile(function, fullgraph=True)
    results = [step(*args) for _ in range(4)][-1]
    for actual, expected in zip(results, function(*(x.double() for x in args)), strict=True):
        actual, expected = actual.numpy(), expected.numpy()
        assert np.abs(actual - expected).max(initial=0) <= tolerance * np.abs(expected).max(
            initial=1
        )
