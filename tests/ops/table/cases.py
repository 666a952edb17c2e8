"""The helpers that declare op cases, and the shared operands."""

import math
import operator
from dataclasses import dataclass

import numpy as np

import anygrad

INF, NAN = math.inf, math.nan
OP_CASES = []


@dataclass
class OpCase:
    name: str
    call: object
    reference: object
    operands: list
    view: bool = False  # The result shares memory with the first operand.
    gradient: bool = True  # False if a float result is detached from the tape.
    compiles: bool = True  # False if the op reads a value in Python or has a data-dependent shape.
    in_pytorch: bool = True
    extremes: bool = False  # Whether to also test with infinite and NaN operands.


def make_uniform_sampler(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def add_case(name, call, reference, *operands, **flags):
    rng = np.random.default_rng(list(name.encode()))

    def make_operand(spec):
        if isinstance(spec, np.ndarray):
            return spec
        # The values are exact in float32, so that one reference is valid for both dtypes.
        values = spec(rng) if callable(spec) else rng.standard_normal(spec)
        return np.asarray(values, np.float32).astype(np.float64)

    OP_CASES.append(OpCase(name, call, reference, list(map(make_operand, operands)), **flags))


def add_numpy_case(name, expression, *operands, **flags):
    """Add a case whose `expression` is valid for both tensors and NumPy arrays."""
    add_case(name, lambda m, *xs: expression(*xs), expression, *operands, **flags)


def add_function_case(name, reference, *operands, args=(), variant="", **flags):
    """Add a case for the function `name`, and one for its in-place method if that exists."""
    label = f"-{variant}" if variant else ""
    add_case(
        name + label,
        lambda m, *xs: operator.attrgetter(name)(m)(*xs, *args),
        reference,
        *operands,
        **flags,
    )
    if hasattr(anygrad.Tensor, f"{name}_") and not variant and not flags.get("view"):
        add_case(
            f"{name}_",
            lambda m, x, *xs: mutate_copy(x, lambda y: getattr(y, f"{name}_")(*xs, *args)),
            lambda x, *xs: np.astype(reference(x, *xs), x.dtype),
            *operands,
            # PyTorch has no gradient for these three in place.
            **flags | {"extremes": False, "in_pytorch": name not in ("asinh", "acosh", "atanh")},
        )


def mutate_copy(x, mutate):
    """Return a copy of `x` after calling `mutate` on it."""
    y = x.copy() if isinstance(x, np.ndarray) else x.clone()
    mutate(y)
    return y


def assign_to_copy(x, key, value):
    return mutate_copy(x, lambda y: operator.setitem(y, key, value))


MATRIX, CUBE = (3, 4), (2, 3, 4)
POSITIVE = make_uniform_sampler(0.5, 2, 3, 4)
UNIT = make_uniform_sampler(-0.9, 0.9, 3, 4)
INTEGERS = np.array([[7, -7, 0, 12], [-3, 5, 1, -128], [2, 2, -1, 9]])
DIVISORS = np.array([2, 3, -4, -5])
MASK, ROW_MASK = INTEGERS > 1, np.array([True, False, True])
INDICES, INDEX_PAIRS = np.array([2, 0, 2, -1]), np.array([[0, 1], [1, 1]])
