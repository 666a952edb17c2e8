"""Whatever a compiled function reads from Python may change between calls."""

import argparse
import array
import collections
import configparser
import contextvars
import dataclasses
import enum
import functools
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from compiler.compile_helpers import (
    assert_falls_back,
    assert_matches_eager,
    call_with_random_inputs,
    get_call_counts,
)

import anygrad

SCALE = 2.0


class EmptyObject:
    pass


class Slotted:
    __slots__ = ("scale",)


@dataclasses.dataclass
class Settings:
    scale: float = 2.0


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class WithProperty:
    @property
    def scale(self):
        return self._hidden

    @scale.setter
    def scale(self, value):
        self._hidden = value


def call_after_each_change(step, set_value):
    """Yield the results of several calls after each of three calls of `set_value`."""
    for value in (2.0, 3.0, 2.0):
        set_value(value)
        yield from call_with_random_inputs(step, 3, call_count=4)


@assert_matches_eager
def test_closure_variable_is_guarded(compile):
    scale = None

    def set_value(value):
        nonlocal scale
        scale = value

    yield from call_after_each_change(compile(lambda x: x * scale), set_value)


def apply_scale(x):
    return x * SCALE


@assert_matches_eager
def test_global_of_a_callee_is_guarded(compile, monkeypatch):
    step = compile(lambda x: apply_scale(x) + 1)
    yield from call_after_each_change(
        step, lambda value: monkeypatch.setitem(globals(), "SCALE", value)
    )


@pytest.mark.parametrize(
    "make_holder",
    [
        EmptyObject, Slotted, Settings, AttributeDict, WithProperty, argparse.Namespace,
        threading.local, types.SimpleNamespace, lambda: type("Config", (), {}),
        lambda: types.ModuleType("config"), lambda: lambda: None, lambda: anygrad.zeros(1),
    ],
)  # fmt: skip
@pytest.mark.parametrize("is_argument", [False, True])
@assert_matches_eager
def test_attribute_is_guarded(compile, make_holder, is_argument):
    config = make_holder()
    step = compile((lambda x, c: x * c.scale) if is_argument else (lambda x: x * config.scale))
    call = (lambda x: step(x, config)) if is_argument else step
    yield from call_after_each_change(call, lambda value: setattr(config, "scale", value))


KEY = "scale"
DICT_READERS = {
    "literal": lambda d: lambda x: x * d["scale"],
    "get": lambda d: lambda x: x * d.get("scale", 1),
    "global key": lambda d: lambda x: x * d["other"] * d[KEY],
    "computed key": lambda d: lambda x: x * d["other"] * d["SCALE".lower()],
    "values": lambda d: lambda x: x * d["other"] * sum(d.values()),
    "keywords": lambda d: lambda x: (lambda other, scale: x * scale)(**d) * d["other"],
    "alias": lambda d: lambda x: x * d["other"] * (lambda e: e[max(e)])(d),
    "default": lambda d: lambda x, d=d: x * d["scale"],
    "partial": lambda d: functools.partial(lambda d, x: x * d["scale"], d),
    "proxy": lambda d: (lambda view: lambda x: x * view["scale"])(types.MappingProxyType(d)),
    "chain": lambda d: (lambda view: lambda x: x * view["scale"])(collections.ChainMap({}, d)),
    "bound get": lambda d: (lambda get: lambda x: x * get("scale"))(d.get),
}


@pytest.mark.parametrize("reader", DICT_READERS)
@assert_matches_eager
def test_dict_entry_is_guarded(compile, reader):
    config = {"other": 5.0}
    step = compile(DICT_READERS[reader](config))
    yield from call_after_each_change(step, lambda value: config.update(scale=value))


@pytest.mark.parametrize(
    "make_holder",
    [
        lambda: [0.0], lambda: {0: 0.0, "a": 1}, lambda: np.zeros(1), lambda: array.array("d", [0]),
        lambda: collections.deque([0.0]), lambda: collections.UserList([0.0]),
    ],
)  # fmt: skip
@assert_matches_eager
def test_nested_item_is_guarded(compile, make_holder):
    holder = {"nested": (make_holder(),)}
    step = compile(lambda x: x * holder["nested"][0][0])
    yield from call_after_each_change(step, lambda value: holder["nested"][0].__setitem__(0, value))


@pytest.mark.parametrize("values", [(1, 1.0, True), (0.0, -0.0), (float("nan"), float("nan"))])
@assert_matches_eager
def test_equal_numbers_are_not_always_interchangeable(compile, values):
    box = [None]
    from_list = compile(lambda: anygrad.full((), box[0]))
    from_argument = compile(lambda value: anygrad.full((), value))
    for box[0] in values:
        for _ in range(4):
            yield [(x, 1 / x) for x in (from_list(), from_argument(box[0]))]


@pytest.mark.parametrize(
    "read",
    [
        lambda c: getattr(c, KEY), lambda c: vars(c)[KEY], lambda c: c.__dict__[KEY],
        lambda c: dataclasses.astuple(c)[0], lambda c: getattr(c, "scale", 1),
    ],
)  # fmt: skip
@assert_matches_eager
def test_attribute_read_by_reflection_is_guarded(compile, read):
    config = Settings()
    step = compile(lambda x: x * read(config))
    yield from call_after_each_change(step, lambda value: setattr(config, "scale", value))


@pytest.mark.parametrize("owner", ["instance", "subclass", "base"])
@pytest.mark.parametrize("is_inherited", [False, True])
@assert_matches_eager
def test_attribute_added_later_is_guarded(compile, owner, is_inherited):
    base = type("Base", (), {"scale": 7.0} if is_inherited else {})
    config = type("Config", (base,), {})()
    step = compile(lambda x: x * getattr(config, "scale", 1))
    yield from call_with_random_inputs(step, 3)
    {"instance": config, "subclass": type(config), "base": base}[owner].scale = 3.0
    yield from call_with_random_inputs(step, 3)


@assert_matches_eager
def test_key_added_later_is_guarded(compile):
    config = {}
    step = compile(lambda x: x * config.get("scale", 1))
    yield from call_with_random_inputs(step, 3)
    config["scale"] = 3.0
    yield from call_with_random_inputs(step, 3)


@pytest.mark.parametrize("wrap", [lambda f: f, staticmethod, classmethod])
@assert_matches_eager
def test_replaced_method_is_guarded(compile, wrap):
    cls = type("Layer", (), {})
    layer = cls()
    step = compile(lambda x: layer(x))
    yield from call_after_each_change(
        step, lambda v: setattr(cls, "__call__", wrap(lambda *args: args[-1] * v))
    )


@assert_matches_eager
def test_function_code_is_guarded(compile):
    def add_offset(x):
        return x + 1

    step = compile(lambda x: add_offset(x))
    yield from call_with_random_inputs(step, 3)
    add_offset.__code__ = (lambda x: x + 2).__code__
    yield from call_with_random_inputs(step, 3)


@assert_matches_eager
def test_locally_imported_module_is_guarded(compile, monkeypatch):
    module = types.ModuleType("some_settings")
    monkeypatch.setitem(sys.modules, "some_settings", module)

    @compile
    def step(x):
        from some_settings import scale

        return x * scale

    yield from call_after_each_change(step, lambda value: setattr(module, "scale", value))


@assert_matches_eager
def test_environment_variable_is_guarded(compile, monkeypatch):
    step = compile(lambda x: x * float(os.environ["SOME_SCALE"]))
    yield from call_after_each_change(
        step, lambda value: monkeypatch.setenv("SOME_SCALE", str(value))
    )


@assert_matches_eager
def test_config_parser_is_guarded(compile):
    parser = configparser.ConfigParser()
    step = compile(lambda x: x * parser.getfloat("DEFAULT", "scale"))
    yield from call_after_each_change(
        step, lambda value: parser.set("DEFAULT", "scale", str(value))
    )


@assert_matches_eager
def test_context_variable_is_guarded(compile):
    variable = contextvars.ContextVar("scale")
    yield from call_after_each_change(compile(lambda x: x * variable.get()), variable.set)


@assert_matches_eager
def test_weak_referent_is_guarded(compile):
    config = Settings()
    reference = weakref.ref(config)
    step = compile(lambda x: x * reference().scale)
    yield from call_after_each_change(step, lambda value: setattr(config, "scale", value))


@assert_matches_eager
def test_enum_argument_and_set_membership_is_guarded(compile):
    Kind = enum.Enum("Kind", "DOUBLE SQUARE")
    flags = set()
    step = compile(lambda x, kind: (x * 2 if kind is Kind.DOUBLE else x * x) + ("shift" in flags))
    for kind in [*Kind, *Kind]:
        yield from call_with_random_inputs(functools.partial(step, kind=kind), 3, call_count=4)
        flags.add("shift")


@assert_matches_eager
def test_closure_of_a_decorated_function_is_guarded(compile):
    config = Settings()
    step = compile(anygrad.no_grad()(lambda x: x * config.scale))
    yield from call_after_each_change(step, lambda value: setattr(config, "scale", value))


@assert_matches_eager
def test_rebound_tensor_and_its_shape_is_guarded(compile):
    box = EmptyObject()
    step = compile(lambda x: x * box.used.sum() * len(box.measured))
    for size in (2, 3):
        box.used = box.measured = anygrad.randn(size)
        yield from call_with_random_inputs(step, 3)
        box.measured = anygrad.zeros(9)
        yield from call_with_random_inputs(step, 3)
        box.used.data = anygrad.randn(4)
        yield from call_with_random_inputs(step, 3)


def test_unread_state_causes_no_retrace():
    class Trainer:
        def __init__(self):
            self.weight = anygrad.ones(3, requires_grad=True)
            self.optimizer = anygrad.optim.SGD([self.weight], lr=0.1)
            self.rows, self.config = np.zeros((100_000, 3)), {"scale": 2.0}
            self.step, self.loss, self.history = 0, None, []

        @anygrad.compile(fullgraph=True)
        def train_step(self, x):
            if getattr(self, "is_noisy", False):
                x = x + np.random.rand()
            self.optimizer.zero_grad()
            loss = (self.weight * x).sum() * self.config["scale"] / len(self.rows)
            loss.backward()
            self.optimizer.step()
            return {"loss": loss}

    trainer = Trainer()
    for trainer.step in range(10):
        trainer.loss = trainer.train_step(anygrad.tensor(np.random.rand(3)).float())["loss"]
        trainer.history.append(trainer.loss.item())
        trainer.config[f"seen {trainer.step}"] = trainer.rows[0, 0] = trainer.step
    assert get_call_counts(Trainer.train_step) == (8, 2)


@assert_falls_back("reads the raw array table")
def test_reading_a_large_raw_array_falls_back(compile):
    table = np.ones(100_000, np.float32)

    @compile
    def step(x):
        return x * table[:3]  # reported

    yield from call_after_each_change(step, table.fill)


@assert_falls_back("any global")
def test_calling_globals_falls_back(compile, monkeypatch):
    step = compile(lambda x: x * globals()[KEY.upper()])
    yield from call_after_each_change(
        step, lambda value: monkeypatch.setitem(globals(), "SCALE", value)
    )
