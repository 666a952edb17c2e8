"""Pure calls compile, and a call whose inputs no guard can check runs eagerly."""

import bisect
import collections
import contextlib
import copy
import dataclasses
import enum
import fractions
import functools
import gc
import importlib
import itertools
import json
import logging
import math
import operator
import os
import pathlib
import re
import statistics
import sys
import threading
import typing
import warnings

import numpy as np
import pytest
from compiler.compile_helpers import (
    assert_falls_back,
    assert_matches_eager,
    call_with_random_inputs,
    get_call_counts,
)

import anygrad

LOGGER = logging.getLogger("anygrad_tests.calls")
LOCK = threading.Lock()
Mode = enum.Enum("Mode", "TRAIN EVAL")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float = 2.0
    output_directory: pathlib.Path | None = None


PATH_OPTIONS = Options(output_directory=pathlib.Path("runs"))


@contextlib.contextmanager
def provide_scale():
    yield 2


def use_context_managers():
    with provide_scale() as scale, contextlib.nullcontext(), LOCK, np.errstate(all="ignore"):
        return scale


def use_exit_stack():
    with contextlib.ExitStack() as stack:
        return stack.enter_context(provide_scale())


def suppress_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return 2


def collect_garbage():
    gc.collect(0)
    return 2


def import_locally():
    import os.path
    from collections import abc

    return isinstance([], abc.Sequence) + len(os.path.sep)


PURE_CALLS = {
    "math": lambda: math.sqrt(2) * math.prod([1, 2]) * math.pi,
    "builtins": lambda: len([1]) + isinstance(1, int | float) + abs(-1) + round(1.2) + sum([1, 2]),
    "iteration": lambda: max(
        i * a for i, (a, _) in enumerate(zip(sorted([2, 1]), "ab", strict=True))
    ),
    "key_function": lambda: min([-3, 2], key=abs) + sorted(map(math.floor, [1.5]))[0],
    "strings": lambda: len(f"{1.5:.2f}" + "{}".format(2).upper() + "%d" % 3),  # noqa: UP031, UP032
    "regex": lambda: len(re.sub(r"a+(?=z)", "b", "aaz")),
    "json": lambda: json.loads(json.dumps({"a": 2}))["a"],
    "dataclass": lambda: dataclasses.asdict(dataclasses.replace(Options(), scale=3))["scale"],
    "dataclass_repr": lambda: len(repr(Options())),
    "typing": lambda: typing.cast(typing.Optional[int], 2),  # noqa: UP045
    "abc": lambda: 1 + isinstance({}, collections.abc.Mapping),
    "enum": lambda: Mode(1).value + len(Mode["EVAL"].name),
    "collections": lambda: Pair(1, 2)._replace(left=3).left + collections.Counter("aa")["a"],
    "functional": lambda: functools.reduce(operator.mul, itertools.accumulate([1, 2])),
    "copy": lambda: copy.deepcopy({"a": [2]})["a"][0],
    "bisect": lambda: bisect.bisect([1, 2, 3], 2),
    "statistics": lambda: statistics.mean([1, 2]) + float(fractions.Fraction(1, 2)),
    "numpy": lambda: float(np.sqrt(2) * np.prod([1, 2]) * np.linspace(0, 1, 3).mean()),
    "numpy_linalg": lambda: float(np.linalg.norm(np.eye(2)) + np.finfo(np.float32).eps),
    "paths": lambda: len(os.path.join("a", "b")) + len(pathlib.PurePath("a/b.c").suffix),
    "disabled_logger": lambda: LOGGER.debug("scale %s", 2) or 2,
    "disabled_logger_by_name": lambda: logging.getLogger(__name__).debug("scale") or 2,
    "context_managers": use_context_managers,
    "exit_stack": use_exit_stack,
    "catch_warnings": suppress_warnings,
    "garbage_collection": collect_garbage,
    "flush": lambda: sys.stdout.flush() or 2,
    "path_field": lambda: dataclasses.asdict(PATH_OPTIONS)["scale"],
    "import": import_locally,
}


@pytest.mark.parametrize("name", PURE_CALLS)
@assert_matches_eager
def test_pure_call_compiles(compile, name):
    function = PURE_CALLS[name]
    yield from call_with_random_inputs(compile(lambda x: x * function()), 3)


@assert_matches_eager
def test_einops_compiles(compile):
    einops = pytest.importorskip("einops.array_api")
    yield from call_with_random_inputs(
        compile(lambda x: einops.reduce(x, "a (b c) -> c a", "sum", b=2)), (3, 4)
    )


def test_cached_getter_may_read_a_file_on_its_first_call(tmp_path):
    (path := tmp_path / "config.json").write_text('{"scale": 2}')
    get_config = functools.cache(lambda: json.loads(path.read_text()))
    step = anygrad.compile(lambda x: x * get_config()["scale"], fullgraph=True)
    assert [step(anygrad.ones(())).item() for _ in range(5)] == [2] * 5
    assert get_call_counts(step) == (2, 3)


def test_unrelated_environment_variables_cause_no_retrace(monkeypatch):
    step = anygrad.compile(lambda x: x * int(os.getenv("ANYGRAD_TEST_UNSET", "2")), fullgraph=True)
    for index in range(5):
        monkeypatch.setenv("ANYGRAD_TEST_OTHER", str(index))
        assert step(anygrad.ones(())).item() == 2
    assert get_call_counts(step) == (3, 2)


@assert_falls_back("reads the clock|cannot be guarded")
def test_logger_logs_every_call_once_it_is_enabled(compile, caplog):
    caplog.clear()
    step = compile(lambda x: LOGGER.info("step") or x + 1)
    yield from call_with_random_inputs(step, 3)
    with caplog.at_level(logging.INFO, LOGGER.name):
        yield from call_with_random_inputs(step, 3)
    yield len(caplog.records)


@assert_falls_back(r"calls \w+\.stat, whose inputs cannot be guarded")
def test_checking_file_existence_falls_back(compile, tmp_path):
    path = tmp_path / "stop"
    path.unlink(missing_ok=True)
    step = compile(lambda x: x * path.exists())  # reported
    yield from call_with_random_inputs(step, 3)
    path.touch()
    yield from call_with_random_inputs(step, 3)


@pytest.mark.parametrize(
    "get_module", [lambda name: importlib.import_module(name), lambda name: sys.modules[name]]
)
@assert_falls_back("module")
def test_module_with_a_computed_name_runs_eagerly(compile, get_module, monkeypatch):
    step = compile(lambda x: x * get_module("math").tau)
    for value in (2.0, 3.0):
        monkeypatch.setattr(math, "tau", value)
        yield from call_with_random_inputs(step, 3)


@assert_falls_back("calls .*rand")
def test_branch_on_a_pytorch_draw_takes_both_sides(compile):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    step = compile(lambda x: x * 2 if torch.rand(1) < 0.5 else x)
    results = [step(anygrad.ones(())).item() for _ in range(20)]
    assert set(results[5:]) == {1, 2}
    yield results


@assert_falls_back("reads a tensor's values")
def test_branch_on_an_anygrad_draw_takes_both_sides(compile):
    step = compile(lambda x: x * 2 if anygrad.rand(1) < 0.5 else x)
    results = [step(anygrad.ones(())).item() for _ in range(20)]
    assert set(results[5:]) == {1, 2}
    yield results
