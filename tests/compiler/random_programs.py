"""Seeded random programs, whose compiled results must match eager.

`python tests/compiler/random_programs.py FIRST LAST` tries a range of seeds, and prints each
program that fails, minimized to the lines that reproduce the failure.

An even seed gives an exact program: small integers, so that it may compare, round and index.
An odd seed gives a smooth one, in which rounding errors stay small.
"""

import random
import sys
from dataclasses import dataclass, replace

import numpy as np

import anygrad

SIZES = (1, 2, 3, 3, 5, 7, 8, 17, 33)
CALL_COUNT = 6

VIEWS = (
    "{a}.transpose({dim}, -1)", "{a}.flatten()", "{a}.unsqueeze({dim})", "{a}[1:]", "{a}[..., ::2]",
    "{a}[..., :-1]", "{a}[-1]", "{a}[..., 0]", "{a}[:0]", "{a}.expand(3, *{a}.shape)",
    "{a}.reshape({a}.shape[::-1])", "{a}.detach()", "{a}.contiguous()", "{a}.flip({dim})",
)  # fmt: skip
ARITHMETIC = (
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "-{a}", "{a} * 2 + 1", "3 - {a}", "{a}.abs()",
    "{a}.relu()", "{a}.clamp(-1, 2)", "anygrad.maximum({a}, {b})", "anygrad.minimum({a}, {b})",
    "{a}.clone()", "{a}.double()", "{a}.float()", "anygrad.ones_like({a})",
    "{a}.sum()", "{a}.sum({dim})", "{a}.sum({dim}, keepdim=True)", "{a}.sum((0, -1))",
    "{a}.amax({dim})", "{a}.amin({dim}, keepdim=True)", "{a}.max()", "{a}.cumsum({dim})",
    "{a} @ {b}", "{a} @ {b}.transpose(-1, -2)", "{a}.transpose(-1, -2) @ {b}",
    "anygrad.cat([{a}, {b}], {dim})", "anygrad.stack([{a}, {b}], {dim})", "{a}.tile(2)",
    "{a}[index % len({a})]", "{a}[..., index % {a}.shape[-1] - 1]",
    "{a}.index_select({dim}, index % {a}.size({dim}))",
)  # fmt: skip
EXACT = (
    "{a} > {b}", "{a} == {b}", "{a} <= 0", "anygrad.where({a} > 0, {a}, {b})", "{a}.sign()",
    "({a} / 2).floor()", "({a} / 2).round()", "{a} // 2", "{a} % 3", "{a}.isnan()", "~{a}",
    "{a} & {b}", "{a}.bool()", "({a} > 0).long()", "({a} < 1).to(anygrad.uint8)",
    "({a} != 0).int()", "{a}.any({dim})", "{a}.all()", "{a}.argmax({dim})", "{a}.argmin()",
    "{a}.max({dim}).values", "{a}.masked_fill({b} > 0, 2)", "anygrad.randint(4, {a}.shape)",
    "{a}.gather({dim}, {a}.argmax({dim}, keepdim=True))", "anygrad.rand({a}.shape) < 0.5",
    "anygrad.arange({a}.shape[-1]) + {a}",
)  # fmt: skip
SMOOTH = (
    "{a}.tanh()", "{a}.sigmoid()", "{a}.tanh().exp()", "({a} * {a} + 1).log()", "{a}.erf()",
    "({a}.abs() + 1).sqrt()", "{a} / ({b}.abs() + 1)", "{a}.clamp(-3, 3).sin()", "{a} ** 2",
    "({a}.abs() + 1) ** -1.5", "{a}.mean()", "{a}.mean({dim})", "{a}.softmax({dim})",
    "{a}.log_softmax({dim})", "{a}.logsumexp({dim})", "{a}.var({dim}, correction=0)",
    "{a} + anygrad.randn_like({a})", "{a} * anygrad.rand({a}.shape[-1])",
    "anygrad.nn.functional.dropout({a}, 0.3)",
)  # fmt: skip
WRITES = (
    "{a}.add_({b})", "{a}.mul_(2)", "{a}.copy_({b})", "{a}.zero_()", "{a}[0] = {b}[-1]",
    "{a}[1:] = {a}[:-1].clone()", "{a}[..., ::2] += 1", "{a}[index % len({a})] = 2",
    "{a}.copy_({a}.flip({dim}))", "{a}.copy_({a}.transpose(0, -1).clone())",
    "{a}.sub_({a}.sum({dim}, keepdim=True))", "{a}.detach().sub_({b}.detach().sum())",
    "old = {a}.clone(); {a}.copy_({b}); {b}.copy_(old)",
)  # fmt: skip


@dataclass(frozen=True)
class Program:
    """A function of `x0`, `x1` and `index`, with state `s0`, `s1` and parameters `w0`, `w1`."""

    seed: int
    tensors: dict  # The shape and dtype of each tensor, by name.
    has_infinities: bool
    lines: tuple = ()
    results: tuple = ()

    def format_source(self):
        body = ["w0.grad = w1.grad = None", *self.lines, f"return [{', '.join(self.results)}]"]
        return "\n    ".join(["def function(x0, x1, index):", *body])

    def make_tensors(self, call_index):
        rng, tensors = np.random.default_rng([self.seed, call_index]), {}
        for name, (shape, dtype) in self.tensors.items():
            array = np.array(
                rng.normal(size=shape) if self.seed % 2 else rng.integers(-3, 4, shape)
            )
            array = array.astype(dtype)
            if self.has_infinities and array.size and "float" in dtype and rng.random() < 0.3:
                array.flat[rng.integers(array.size)] = rng.choice([np.inf, -np.inf, np.nan])
            tensors[name] = anygrad.tensor(array, requires_grad=name.startswith("w"))
        return tensors

    def run_calls(self, compile, call_count=CALL_COUNT):
        """Return each call's results, followed by every gradient, parameter, argument and state."""
        anygrad.manual_seed(self.seed)
        state = {name: x for name, x in self.make_tensors(0).items() if name[0] in "sw"}
        namespace = {"anygrad": anygrad, **state}
        exec(self.format_source(), namespace)
        function, outputs = compile(namespace["function"]), []
        for call_index in range(call_count):
            data = self.make_tensors(call_index)
            for name, tensor in state.items():
                tensor.assign(data[name])
            results = function(data["x0"], data["x1"], data["index"])
            others = [x.grad for x in state.values() if x.grad is not None]
            others += [state[name].detach() for name in ("w0", "w1")]
            others += [data["x0"], data["x1"], state["s0"], state["s1"]]
            outputs.append([*results, *(x.clone() for x in others)])
        return outputs

    def assert_matches_eager(self):
        expected = self.run_calls(lambda function: function)
        actual = self.run_calls(anygrad.compile(fullgraph=True))
        for call_index, pair in enumerate(zip(actual, expected, strict=True)):
            for index, (actual_tensor, expected_tensor) in enumerate(zip(*pair, strict=True)):
                _assert_close(
                    actual_tensor,
                    expected_tensor,
                    f"call {call_index}, value {index} of\n{self.format_source()}",
                )


def _assert_close(actual, expected, context):
    metadata = [(x.shape, x.dtype, x.requires_grad) for x in (actual, expected)]
    assert metadata[0] == metadata[1], context
    actual, expected = (x.detach().double().numpy() for x in (actual, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * scale, err_msg=context)


def _sample_tensor_specs(rng, is_exact):
    sizes = [rng.choice(SIZES) for _ in range(3)]
    if rng.random() < 0.1:
        sizes[1:] = rng.choice([(70, 130), (257, 65), (0, 4)])
    a, b, c = sizes
    shapes = [(b, c), (b, c), (b, c), (c, b), (c, c), (a, b, c), (c,), (b, 1), (a, 1, c), ()]
    floats = [rng.choice(["float32", "float32", "float64"])] * 6 + ["float32"]
    others = ["int64", "int32", "uint8", "bool"] if is_exact else []
    tensors = {name: (rng.choice(shapes), rng.choice(floats)) for name in ("w0", "w1")}
    for name in ("x0", "x1", "s0", "s1"):
        tensors[name] = (rng.choice(shapes), rng.choice(floats + others))
    return tensors | {"index": ((rng.choice(SIZES),), "int64")}


def _is_valid_program(program):
    try:
        outputs = program.run_calls(lambda function: function, call_count=1)[0]
    except (RuntimeError, TypeError, ValueError, LookupError, NameError, ArithmeticError):
        return False
    # A call that adds an argument or a state tensor to the autograd graph is never compiled.
    return all(x.numel() < 100_000 for x in outputs) and not any(
        x.requires_grad for x in outputs[-4:]
    )


def generate_program(seed):
    """Return a random program, without the lines that are invalid under PyTorch's semantics."""
    rng, is_exact = random.Random(seed), seed % 2 == 0
    program = Program(seed, _sample_tensor_specs(rng, is_exact), has_infinities=rng.random() < 0.25)
    names = [name for name in program.tensors if name != "index"]
    for line_index in range(rng.randint(4, 18)):
        templates = rng.choice(
            [VIEWS, ARITHMETIC, ARITHMETIC, EXACT if is_exact else SMOOTH, WRITES]
        )
        a, b = rng.choice(names[-3:] if rng.random() < 0.6 else names), rng.choice(names)
        line = rng.choice(templates).format(a=a, b=b, dim=rng.choice([0, 1, -1]))
        new_names = () if templates is WRITES else (f"v{line_index}",)
        longer = replace(program, lines=(*program.lines, " = ".join([*new_names, line])))
        if _is_valid_program(replace(longer, results=new_names)):
            program, names = longer, [*names, *new_names]
    program = replace(program, results=(names[-1], *rng.sample(names, 2)))
    loss = " + ".join(f"({name} * {name}.detach().clamp(-2, 2)).sum()" for name in names[-3:])
    for line in (f"({loss}).backward()", "w0.data -= 0.5 * w0.grad", "w1.data -= w1.grad"):
        longer = replace(program, lines=(*program.lines, line))
        if rng.random() < 0.8 and _is_valid_program(longer):
            program = longer
    return program


def _find_failure(program):
    try:
        program.assert_matches_eager()
    except Exception as error:
        return error
    return None


def _minimize_program(program):
    for field in ("results", "lines"):
        for index in reversed(range(len(getattr(program, field)))):
            items = getattr(program, field)
            shorter = replace(program, **{field: items[:index] + items[index + 1 :]})
            if _is_valid_program(shorter) and _find_failure(shorter):
                program = shorter
    return program


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:3])):
        if _find_failure(program := generate_program(seed)):
            program = _minimize_program(program)
            error = _find_failure(program)
            print(f"seed {seed}: {program.tensors}\n{program.format_source()}", flush=True)
            print(f"{type(error).__name__}: {error}\n", flush=True)
