"""Random sampling: the Philox stream, the distributions, and argument validation."""

import math
import pickle

import numpy as np
import pytest
from support import to_numpy

import anygrad

COUNT = 20_000


def assert_matches_distribution(sample, cdf):
    """Run the Kolmogorov-Smirnov test at a significance level of about 0.001."""
    sorted_values = np.sort(to_numpy(sample).ravel())
    cdf_error = np.abs(
        np.vectorize(cdf)(sorted_values)
        - (np.arange(sorted_values.size) + 0.5) / sorted_values.size
    )
    assert cdf_error.max() < 1.95 / math.sqrt(sorted_values.size)


def make_normal_cdf(mean, std):
    return lambda x: (1 + math.erf((x - mean) / std / math.sqrt(2))) / 2


@pytest.mark.parametrize("seed", [0, 12345, 2**63, 2**64 - 1, -7])
def test_rand_is_bitwise_identical_to_numpy_philox(seed):
    anygrad.manual_seed(seed)
    assert anygrad.initial_seed() == seed % 2**64
    block_count = 0
    for shape, dtype in [
        ((3, 3), "float32"),
        ((), "float32"),
        ((0,), "float32"),
        ((5,), "float64"),
    ]:
        stream = np.random.Generator(np.random.Philox(key=seed % 2**64, counter=block_count))
        expected = stream.random(shape, dtype)
        samples = anygrad.rand(shape, dtype=getattr(anygrad, dtype))
        np.testing.assert_array_equal(to_numpy(samples), expected, strict=True)
        block_count += math.ceil(expected.nbytes / 32)


def generate_samples():
    x = anygrad.zeros(5)
    return [
        anygrad.randn(5), anygrad.randint(9, (5,)), anygrad.randperm(5), anygrad.rand_like(x),
        anygrad.randint(2**50, (5,)) % 1000, anygrad.bernoulli(x + 0.5), x.normal_(1, 2),
    ]  # fmt: skip


def test_seeded_samples_match_numpy_backend():
    results = generate_samples()
    anygrad.manual_seed(0)
    with anygrad.use_backend("numpy"):
        for actual, expected in zip(results, generate_samples(), strict=True):
            np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-5, strict=True)


def test_compiled_sampling_advances_the_stream_and_matches_eager():
    compiled = anygrad.compile(generate_samples, fullgraph=True)
    results = [x for _ in range(6) for x in compiled()]
    anygrad.manual_seed(0)
    for actual, expected in zip(
        results, [x for _ in range(6) for x in generate_samples()], strict=True
    ):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-5, strict=True)


def test_generator_has_independent_state_and_is_picklable():
    generator = anygrad.Generator().manual_seed(0)
    assert anygrad.rand(9, generator=generator).tolist() == anygrad.rand(9).tolist()
    restored = pickle.loads(pickle.dumps(generator))
    assert anygrad.rand(3, generator=restored).tolist() == anygrad.rand(3).tolist()


@pytest.mark.parametrize(
    ("sample_function", "cdf"),
    [
        (anygrad.rand_like, lambda x: x),
        (lambda x: x.uniform_(-2, 6), lambda x: (x + 2) / 8),
        (anygrad.randn_like, make_normal_cdf(0, 1)),
        (lambda x: anygrad.randn_like(x.double()), make_normal_cdf(0, 1)),
        (lambda x: x.normal_(3, 0.5), make_normal_cdf(3, 0.5)),
        (lambda x: anygrad.normal(x + 1, x + 2), make_normal_cdf(1, 2)),
        (lambda x: anygrad.randint(-(2**40), 2**40, x.shape), lambda x: x / 2**41 + 0.5),
    ],
)
def test_samples_match_expected_distribution(sample_function, cdf):
    assert_matches_distribution(sample_function(anygrad.zeros(COUNT)), cdf)


def test_randint_is_uniform():
    results, counts = np.unique(to_numpy(anygrad.randint(-2, 3, (COUNT,))), return_counts=True)
    assert results.tolist() == [-2, -1, 0, 1, 2]
    assert counts / COUNT == pytest.approx([0.2] * 5, abs=0.01)


def test_bernoulli_frequencies_match_probabilities():
    probabilities = anygrad.tensor([0, 0.3, 1]).expand(COUNT, 3)
    assert anygrad.bernoulli(probabilities).mean(0).tolist() == [0, pytest.approx(0.3, abs=0.01), 1]
    samples = anygrad.zeros(COUNT, dtype=anygrad.bool).bernoulli_(0.3)
    assert samples.float().mean().item() == pytest.approx(0.3, abs=0.01)


def test_randperm_returns_a_permutation():
    order = anygrad.randperm(100).tolist()
    assert order != sorted(order) == list(range(100))


@pytest.mark.backends("numpy", "cupy")
def test_float16_uniforms_stay_below_one():
    assert anygrad.rand(COUNT, dtype=anygrad.float16).max().item() < 1


@pytest.mark.parametrize(
    ("sample_function", "error", "message"),
    [
        (lambda: anygrad.rand(2, dtype=anygrad.int64), TypeError, "randint"),
        (lambda: anygrad.randint(1, 5), TypeError, "requires a size"),
        (lambda: anygrad.randint(3, 3, (2,)), ValueError, "low < high"),
        (lambda: anygrad.randint(300, (2,), dtype=anygrad.uint8), ValueError, "cannot represent"),
        (lambda: anygrad.randperm(300, dtype=anygrad.int8), ValueError, "cannot represent"),
        (lambda: anygrad.normal(0, -1, (2,)), ValueError, "std >= 0"),
        (lambda: anygrad.normal(0, -anygrad.ones(2)), ValueError, "^normal requires std >= 0"),
        (lambda: anygrad.bernoulli(anygrad.tensor([1.5])), ValueError, "^bernoulli requires"),
        (lambda: anygrad.zeros(2).uniform_(1, 0), ValueError, "a <= b"),
        (lambda: anygrad.manual_seed(2**64), ValueError, "64 bits"),
    ],
)
def test_invalid_arguments_raise_and_leave_rng_state_unchanged(sample_function, error, message):
    with pytest.raises(error, match=message):
        sample_function()
    reference_generator = anygrad.Generator().manual_seed(0)
    assert anygrad.rand(2).tolist() == anygrad.rand(2, generator=reference_generator).tolist()


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (2, True)])
def test_multinomial_frequencies_match_weights(count, replacement):
    samples = anygrad.tensor([0.0, 1, 0, 3, 0]).expand(4000, 5).multinomial(count, replacement)
    assert (samples.shape, samples.dtype) == ((4000, count), anygrad.int64)
    assert samples.unique().tolist() == [1, 3]
    assert (samples[:, 0] == 3).float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert bool((samples[:, :1] == samples[:, 1:]).any()) == replacement


def test_set_rng_state_resumes_the_stream():
    anygrad.manual_seed(2**64 - 1)
    anygrad.rand(5)
    state, expected = anygrad.get_rng_state(), anygrad.rand(3)
    assert (state.dtype, state.device) == (anygrad.uint8, "cpu")
    assert anygrad.rand(3, generator=anygrad.Generator().set_state(state)).equal(expected)
    anygrad.seed()
    anygrad.set_rng_state(state)
    assert anygrad.rand(3).equal(expected)


def test_integer_and_exponential_samples_have_expected_range_and_mean():
    x = anygrad.empty(4000)
    assert x.random_(3).unique().tolist() == [0, 1, 2]
    assert anygrad.randint_like(x, 2, 4).unique().tolist() == [2, 3]
    assert x.exponential_(4).mean().item() == pytest.approx(0.25, abs=0.02)
