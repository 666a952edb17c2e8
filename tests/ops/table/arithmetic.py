"""Cases for the unary, binary and ternary elementwise functions."""

import math
import operator
import statistics

import numpy as np
from ops.table.cases import (
    DIVISORS,
    INTEGERS,
    MASK,
    MATRIX,
    POSITIVE,
    UNIT,
    add_case,
    add_function_case,
    add_numpy_case,
    make_uniform_sampler,
    mutate_copy,
)

# Unary functions

UNARY = {
    "neg": (np.negative, MATRIX), "abs": (np.abs, MATRIX), "sign": (np.sign, MATRIX),
    "reciprocal": (np.reciprocal, POSITIVE), "square": (np.square, MATRIX),
    "sqrt": (np.sqrt, POSITIVE), "rsqrt": (lambda x: x**-0.5, POSITIVE),
    "exp": (np.exp, MATRIX), "expm1": (np.expm1, MATRIX), "log": (np.log, POSITIVE),
    "log1p": (np.log1p, POSITIVE), "log2": (np.log2, POSITIVE), "log10": (np.log10, POSITIVE),
    "sin": (np.sin, MATRIX), "cos": (np.cos, MATRIX), "tan": (np.tan, UNIT),
    "asin": (np.asin, UNIT), "acos": (np.acos, UNIT), "atan": (np.atan, MATRIX),
    "sinh": (np.sinh, MATRIX), "cosh": (np.cosh, MATRIX), "tanh": (np.tanh, MATRIX),
    "erf": (np.vectorize(math.erf), MATRIX), "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), MATRIX),
    "relu": (lambda x: np.maximum(x, 0), MATRIX), "floor": (np.floor, MATRIX),
    "ceil": (np.ceil, MATRIX), "trunc": (np.trunc, MATRIX), "round": (np.round, MATRIX),
}  # fmt: skip

for name, (reference, operand) in UNARY.items():
    add_function_case(name, reference, operand, extremes=True)
for name in ("neg", "abs", "sign", "relu", "floor", "exp"):
    add_function_case(name, UNARY[name][0], INTEGERS, variant="integers")
for name in ("isnan", "isinf", "isfinite"):
    add_function_case(name, getattr(np, name), MATRIX, extremes=True)
add_function_case("round", np.round, np.array([0.5, 1.5, -2.5], np.float32), variant="halves")
add_case("round-decimals", lambda m, x: m.round(x, decimals=2), lambda x: x.round(2), MATRIX)
add_case(
    "round-tens", lambda m, x: m.round(x * 99, decimals=-1), lambda x: (x * 99).round(-1), MATRIX
)

# Arithmetic

BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "remainder": np.remainder, "maximum": np.maximum, "minimum": np.minimum,
}  # fmt: skip
for name, reference in BINARY.items():
    add_function_case(name, reference, POSITIVE, POSITIVE, extremes=True)
    add_function_case(
        name,
        reference,
        make_uniform_sampler(0.5, 2, 3, 1),
        make_uniform_sampler(0.5, 2, 2, 1, 4),
        variant="broadcast",
    )
    add_function_case(name, reference, INTEGERS, abs(DIVISORS), variant="integers")
for name in ("add", "mul", "maximum", "minimum"):
    add_function_case(name, BINARY[name], MASK, MASK[1], variant="booleans")
add_function_case("floor_divide", np.floor_divide, np.float32(INTEGERS), np.float32(DIVISORS))
add_function_case("floor_divide", np.floor_divide, INTEGERS, DIVISORS, variant="integers")
add_function_case(
    "remainder", np.remainder, MATRIX, make_uniform_sampler(-2, -1, 4), variant="negative"
)
add_function_case("remainder", np.remainder, INTEGERS, DIVISORS, variant="negative-integers")
add_case(
    "add-alpha", lambda m, a, b: m.add(a, b, alpha=0.3), lambda a, b: a + 0.3 * b, MATRIX, (4,)
)
add_case("sub-alpha", lambda m, a, b: m.sub(a, b, alpha=2), lambda a, b: a - 2 * b, MATRIX, (4,))
add_case(
    "add-alpha-integers",
    lambda m, a, b: m.add(a, b, alpha=0.1),
    lambda a, b: a + 0.1 * b,
    MATRIX,
    INTEGERS,
)
for mode, round_function in {"floor": np.floor, "trunc": np.trunc}.items():
    for dtype in (np.float32, np.int8):
        add_case(
            f"div-{mode}-{dtype.__name__}",
            lambda m, a, b, mode=mode: m.div(a, b, rounding_mode=mode),
            lambda a, b, round_function=round_function, dtype=dtype: dtype(round_function(a / b)),
            dtype(INTEGERS),
            dtype(DIVISORS),
        )
for exponent in (0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, 1.7):
    add_numpy_case(f"__pow__-{exponent}", lambda x, p=exponent: x**p, POSITIVE, extremes=True)
add_numpy_case("__pow__-negative-base", lambda x: x**3, MATRIX)
for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    apply, update = getattr(operator, name), getattr(operator, f"i{name}")
    operand = np.float32(abs(INTEGERS) % 5 + 1) if name == "floordiv" else POSITIVE
    add_numpy_case(f"__{name}__-number", lambda x, f=apply: f(x, 1.5), operand)
    add_numpy_case(f"__r{name}__", lambda x, f=apply: f(3, x), operand, in_pytorch=name != "mod")
    add_numpy_case(
        f"__i{name}__",
        lambda a, b, f=update: mutate_copy(a, lambda y: f(y, b[0])),
        operand,
        operand,
    )
add_numpy_case("__neg__", lambda x: -x, ())
add_numpy_case("__abs__", abs, MATRIX)
add_numpy_case("__pos__", lambda x: +x, MATRIX, view=True)
for name in ("clamp", "clip"):
    add_function_case(name, lambda x: x.clip(-0.5, 0.5), MATRIX, args=(-0.5, 0.5), extremes=True)
add_function_case(
    "clamp",
    np.clip,
    MATRIX,
    make_uniform_sampler(-1, 0, 4),
    make_uniform_sampler(0, 1, 3, 1),
    variant="tensors",
)
add_function_case("clamp", lambda x: x.clip(1, -1), MATRIX, args=(1, -1), variant="crossed")
add_function_case(
    "clamp", lambda x: x.clip(None, 0.5), INTEGERS, args=(None, 0.5), variant="integers"
)
add_function_case("clamp_min", lambda x: x.clip(0.1, None), MATRIX, args=(0.1,))
add_function_case("clamp_max", lambda x: x.clip(None, 0.1), MATRIX, args=(0.1,))
add_function_case("lerp", lambda a, b, w: a + w * (b - a), MATRIX, (4,), (3, 1))
add_function_case(
    "lerp", lambda a, b: a + 0.3 * (b - a), MATRIX, (4,), args=(0.3,), variant="number"
)
add_function_case("addcmul", lambda a, b, c: a + b * c, MATRIX, (4,), (3, 1))
add_function_case("addcdiv", lambda a, b, c: a + b / c, MATRIX, (4,), POSITIVE)
add_case(
    "addcmul-value",
    lambda m, a, b: m.addcmul(a, b, b, value=-0.2),
    lambda a, b: a - 0.2 * b * b,
    MATRIX,
    (4,),
)

# Comparisons, logic and selection

for name in ("eq", "ne", "lt", "le", "gt", "ge"):
    compare = getattr(operator, name)
    add_function_case(name, compare, MATRIX, MATRIX, extremes=True)
    add_numpy_case(f"__{name}__", lambda x, f=compare: f(x, 2), INTEGERS)
for name in ("and", "or", "xor"):
    apply, update = getattr(operator, f"__{name}__"), getattr(operator, f"i{name}")
    add_function_case(f"bitwise_{name}", apply, INTEGERS, DIVISORS)
    add_function_case(
        f"logical_{name}", getattr(np, f"logical_{name}"), np.float32(INTEGERS), MASK[0]
    )
    add_numpy_case(f"__{name}__", apply, MASK, MASK[1])
    add_numpy_case(f"__r{name}__", lambda x, f=apply: f(6, x), INTEGERS)
    add_numpy_case(
        f"__i{name}__", lambda a, b, f=update: mutate_copy(a, lambda y: f(y, b)), MASK, MASK[1]
    )
add_function_case("bitwise_not", np.invert, INTEGERS)
add_function_case("logical_not", np.logical_not, INTEGERS)
add_numpy_case("__invert__", operator.invert, MASK)
add_function_case("where", np.where, MASK, MATRIX, (4,), extremes=True)
add_function_case(
    "where", lambda c, x: np.where(c, x, 2), MASK, (3, 1), args=(2,), variant="number"
)
add_function_case("where", lambda c: np.where(c, 1, 0.5), MASK, args=(1, 0.5), variant="numbers")
add_function_case("where", np.where, MASK, variant="indices", compiles=False)
add_case("where-method", lambda m, c, a, b: a.where(c, b), np.where, MASK, MATRIX, ())
add_function_case("masked_fill", lambda x, c: np.where(c, -2, x), MATRIX, MASK[0], args=(-2,))
add_function_case(
    "masked_fill", lambda x, c, v: np.where(c, v, x), MATRIX, MASK, (), variant="tensor"
)
add_function_case(
    "isclose", lambda a, b: np.isclose(a, b, 0.9), MATRIX, MATRIX, args=(0.9,), extremes=True
)
for name, reference in {"allclose": np.allclose, "equal": np.array_equal}.items():
    add_case(
        name,
        lambda m, a, b, name=name: m.tensor([getattr(m, name)(a, other) for other in (a, b)]),
        lambda a, b, f=reference: np.array([f(a, a), f(a, b)]),
        MATRIX,
        MATRIX,
        compiles=False,
    )


# Less common functions


def vectorize_float64(scalar_function):
    return np.vectorize(scalar_function, otypes=[float])


def compute_normal_cdf(x):
    return vectorize_float64(math.erfc)(-x / math.sqrt(2)) / 2


def compute_polygamma(x, n):
    """Sum the defining series, with the Euler-Maclaurin estimate of its tail."""
    z = x + 2000
    tail = (z**-n / n if n else -np.log(z)) + z ** -(n + 1) / 2 + (n + 1) * z ** -(n + 2) / 12
    terms = (x[..., None] + np.arange(2000)) ** -(n + 1.0)
    return (-1) ** (n + 1) * math.factorial(n) * (terms.sum(-1) + tail)


PROBABILITIES = make_uniform_sampler(0.05, 0.95, 3, 4)
ABOVE_ONE = make_uniform_sampler(1.2, 3, 3, 4)
NON_POLE_VALUES = np.array([-3.375, -0.5, 0.125, 1, 2, 2.5, 11.5, 30])
compute_normal_quantile = vectorize_float64(statistics.NormalDist().inv_cdf)
LESS_COMMON_UNARY = {
    "asinh": (np.asinh, MATRIX), "acosh": (np.acosh, ABOVE_ONE), "atanh": (np.atanh, UNIT),
    "exp2": (np.exp2, MATRIX), "frac": (lambda x: np.modf(x)[0], MATRIX),
    "deg2rad": (np.deg2rad, MATRIX), "rad2deg": (np.rad2deg, MATRIX),
    "sinc": (np.sinc, np.array([0, 2**-6, -0.25, 2.5])), "nan_to_num": (np.nan_to_num, MATRIX),
    "logit": (lambda x: np.log(x / (1 - x)), PROBABILITIES), "signbit": (np.signbit, MATRIX),
    "isposinf": (np.isposinf, MATRIX), "isneginf": (np.isneginf, MATRIX),
    "erfc": (vectorize_float64(math.erfc), make_uniform_sampler(-3, 5, 3, 4)),
    "erfinv": (lambda x: compute_normal_quantile((x + 1) / 2) / math.sqrt(2), UNIT),
    "lgamma": (vectorize_float64(math.lgamma), NON_POLE_VALUES),
    "digamma": (lambda x: compute_polygamma(x, 0), NON_POLE_VALUES),
}  # fmt: skip
for name, (reference, operand) in LESS_COMMON_UNARY.items():
    add_function_case(name, reference, operand, extremes=name not in ("sinc", "logit", "digamma"))
add_function_case(
    "logit",
    lambda x: np.log(1 / (1 - x.clip(0.25, 0.75)) - 1),
    PROBABILITIES,
    args=(0.25,),
    variant="eps",
)
add_case("polygamma", lambda m, x: m.polygamma(2, x), lambda x: compute_polygamma(x, 2), POSITIVE)
add_case(
    "polygamma-method",
    lambda m, x: x.polygamma(1),
    lambda x: compute_polygamma(x, 1),
    NON_POLE_VALUES[:4],
)
SPECIAL = {
    "erfcx": (
        lambda x: np.exp(x * x) * vectorize_float64(math.erfc)(x), make_uniform_sampler(-1, 6, 4)
    ),
    "ndtr": (compute_normal_cdf, MATRIX), "ndtri": (compute_normal_quantile, PROBABILITIES),
    "log_ndtr": (lambda x: np.log(compute_normal_cdf(x)), make_uniform_sampler(-9, 3, 6)),
    "entr": (lambda x: -x * np.log(x), POSITIVE),
    "xlog1py": (lambda a, b: a * np.log1p(b), MATRIX, POSITIVE),
}  # fmt: skip
for name, (reference, *operands) in SPECIAL.items():
    add_function_case(f"special.{name}", reference, *operands, extremes=name == "entr")
add_function_case(
    "special.multigammaln",
    vectorize_float64(lambda x: math.lgamma(x) + math.lgamma(x - 0.5) + math.log(math.pi) / 2),
    ABOVE_ONE,
    args=(2,),
)
LESS_COMMON_BINARY = {
    "true_divide": np.divide, "rsub": lambda a, b: b - a, "fmod": np.fmod, "fmax": np.fmax,
    "fmin": np.fmin, "atan2": np.atan2, "hypot": np.hypot, "copysign": np.copysign,
    "logaddexp": np.logaddexp, "logaddexp2": np.logaddexp2,
}  # fmt: skip
for name, reference in LESS_COMMON_BINARY.items():
    add_function_case(name, reference, MATRIX, (4,), extremes=name != "fmod")
add_function_case("fmod", np.fmod, INTEGERS, DIVISORS, variant="integers")
add_function_case("xlogy", lambda a, b: a * np.log(b), MATRIX, POSITIVE, extremes=True)
add_function_case("heaviside", lambda a, b: np.where(a, a > 0, b), INTEGERS, DIVISORS)
for side in ("left", "right"):
    apply, update = getattr(operator, f"{side[0]}shift"), getattr(operator, f"i{side[0]}shift")
    add_function_case(f"bitwise_{side}_shift", apply, INTEGERS, abs(DIVISORS))
    add_numpy_case(f"__r{side[0]}shift__", lambda x, f=apply: f(96, x), abs(DIVISORS))
