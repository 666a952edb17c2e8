"""Comparison with PyTorch on the sample inputs of its operator database."""

import functools
import inspect
import itertools
import warnings

import numpy as np
import pytest
from support import to_numpy

import anygrad

torch = pytest.importorskip("torch")

MAX_SAMPLE_COUNT = 25
MIN_MATCH_COUNT = 250
MIN_MATCH_RATIO = 0.97
RTOL, ATOL = 1e-3, 1e-4

# These return random values or, in PyTorch, uninitialized memory.
NONDETERMINISTIC_OPS = {
    "bernoulli", "multinomial", "normal", "rand_like", "randint", "randint_like", "randn",
    "randn_like", "empty", "empty_like", "new_empty", "nn.functional.alpha_dropout",
    "nn.functional.dropout", "nn.functional.dropout2d", "nn.functional.dropout3d",
    "nn.functional.feature_alpha_dropout", "nn.functional.rrelu",
}  # fmt: skip
# These return vectors that are defined only up to sign.
SIGN_AMBIGUOUS_OPS = {"linalg.eigh", "linalg.svd"}


def swap_first_two_args(function):
    return lambda first, second, *args, **kwargs: function(second, first, *args, **kwargs)


# The samples of these entries must be adapted to the function's signature.
ADAPTERS = {
    **dict.fromkeys(["einsum", "where", "polygamma", "special.polygamma"], swap_first_two_args),
    **dict.fromkeys(
        ["nn.functional.embedding", "nn.functional.embedding_bag"], swap_first_two_args
    ),
    "zero_": lambda zero_: lambda x: zero_(x.clone()),
    "linalg.pinv.singular": lambda pinv: lambda a, b: pinv(a @ b.mT),
}


def find_function(library, name):
    """Return a callable for the function, method or property `name`, or None."""
    *path, last = name.split(".")
    owner = functools.reduce(lambda owner, part: getattr(owner, part, None), path, library)
    if callable(function := getattr(owner, last, None)):
        return function
    if path or not hasattr(library.Tensor, name):
        return None
    if not callable(getattr(library.Tensor, name)):
        return lambda x: getattr(x, name)
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def convert_argument(library, value, leaves):
    """Copy a sample argument to `library`, and append each differentiable tensor to `leaves`."""
    if isinstance(value, torch.Tensor):
        tensor = library.tensor(to_numpy(value), requires_grad=value.requires_grad)
        if value.requires_grad:
            leaves.append(tensor)
        return tensor
    if isinstance(value, torch.dtype | torch.memory_format):
        return getattr(library, str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, torch.nn.Module):
        return getattr(library.nn, type(value).__name__)()
    if type(value) in (list, tuple):
        return type(value)(convert_argument(library, item, leaves) for item in value)
    if isinstance(value, dict):
        return {key: convert_argument(library, item, leaves) for key, item in value.items()}
    return value


def flatten_outputs(result):
    is_nested = isinstance(result, list | tuple)
    return [y for item in result for y in flatten_outputs(item)] if is_nested else [result]


def run_sample(library, entry, sample, grad_output_indices=None):
    """Return the outputs and gradients as arrays, and the indices of the differentiated outputs."""
    leaves = []
    args, kwargs = convert_argument(library, ((sample.input, *sample.args), sample.kwargs), leaves)
    adapt = ADAPTERS.get(entry.full_name) or ADAPTERS.get(entry.name, lambda function: function)
    outputs = flatten_outputs(adapt(find_function(library, entry.name))(*args, **kwargs))
    if entry.name in SIGN_AMBIGUOUS_OPS:
        outputs = [y.abs() for y in outputs]
    if grad_output_indices is None:
        grad_output_indices = [
            i for i, y in enumerate(outputs) if getattr(y, "requires_grad", False)
        ]
    rng, total = np.random.default_rng(0), library.zeros(())
    for y in (outputs[i] for i in grad_output_indices):
        total = total + (y * library.tensor(rng.uniform(0.5, 1.5, y.shape), dtype=y.dtype)).sum()
    gradients = [None] * len(leaves)
    if total.requires_grad:
        gradients = library.autograd.grad(total, leaves, allow_unused=True)
    outputs += [
        x.detach().zero_() if g is None else g for x, g in zip(leaves, gradients, strict=True)
    ]
    outputs = [y.float() if getattr(y, "dtype", None) is library.bfloat16 else y for y in outputs]
    return [
        y.numpy(force=True) if library.is_tensor(y) else np.asarray(y) for y in outputs
    ], grad_output_indices


def is_random(sample):
    return sample.kwargs.get("dropout_p", 0) > 0


def find_mismatch(entry):
    """Describe the first sample whose result differs from PyTorch's, or return None."""
    torch.manual_seed(0)
    samples = entry.sample_inputs("cpu", torch.float32, requires_grad=entry.supports_autograd)
    for sample_index, sample in enumerate(itertools.islice(samples, MAX_SAMPLE_COUNT)):
        if is_random(sample):
            continue
        expected, grad_output_indices = run_sample(torch, entry, sample)
        try:
            actual, _ = run_sample(anygrad, entry, sample, grad_output_indices)
            for index, (actual_array, expected_array) in enumerate(
                zip(actual, expected, strict=True)
            ):
                np.testing.assert_allclose(
                    actual_array, expected_array, RTOL, ATOL, err_msg=f"array {index}", strict=True
                )
        except Exception as error:
            message = " ".join(str(error).split())[:300]
            return f"sample {sample_index}: {type(error).__name__}: {message}"
    return None


def get_supported_entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return [
        entry
        for entry in op_db
        if entry.supports_dtype(torch.float32, "cpu")
        and entry.name not in NONDETERMINISTIC_OPS
        and "sparse" not in entry.name  # These use PyTorch-specific sparse layouts.
        and find_function(anygrad, entry.name)
    ]


@pytest.mark.backends("numpy")
def test_op_db_samples_match_pytorch_in_value_shape_dtype_and_gradient(monkeypatch):
    pytest.importorskip("expecttest", reason="PyTorch's samples import it")
    # For each sample, PyTorch searches the stack for a `unittest` test, which triples the time.
    monkeypatch.setattr(inspect, "stack", list)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        # C++ warnings name the caller's module.
        warnings.filterwarnings("ignore", category=UserWarning)
        entries = get_supported_entries()
        mismatches = {
            entry.full_name: mismatch for entry in entries if (mismatch := find_mismatch(entry))
        }
    match_count = len(entries) - len(mismatches)
    report = "\n".join(
        [f"{match_count} of {len(entries)} match", *map(": ".join, mismatches.items())]
    )
    print(report)  # Shown with `pytest -s`.
    assert match_count >= max(MIN_MATCH_COUNT, MIN_MATCH_RATIO * len(entries)), report
