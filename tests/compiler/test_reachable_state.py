"""A compiled function matches eager after a change to any Python state that it can reach."""

import enum
import functools
import gc
import math
import random
import sys
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
from compiler.compile_helpers import get_call_counts, get_explanation
from compiler.python_state import CONTAINERS, GUARDED_STORES, OPAQUE_STORES, Box

import anygrad
from anygrad.compiler import CompileError, CompileWarning


@pytest.fixture(autouse=True)
def restore_process_state(monkeypatch):
    monkeypatch.setenv("ANYGRAD_TEST_SCALE", "0")
    monkeypatch.setattr(sys, "anygrad_test_scale", 0, raising=False)
    limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(limit)


def assert_matches_eager_after_changes(function, changes, call_count=5, **options):
    """Compare with eager before and after each of `changes`, and return the compiled function."""
    step, x = anygrad.compile(function, **options), anygrad.ones(2)
    results = []
    for mutate_state in [lambda: None, *changes]:
        mutate_state()
        for _ in range(call_count):
            actual = step(x).tolist()
            assert actual == function(x).tolist(), get_explanation(step)
        results.append(actual)
    assert results[0] != results[1]
    return step


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("name", [*CONTAINERS, *GUARDED_STORES])
def test_guarded_state_compiles_and_is_never_stale(name):
    holder, read, write = (CONTAINERS | GUARDED_STORES)[name](1)
    step = assert_matches_eager_after_changes(
        lambda x: x * read(holder), [lambda: write(5)], fullgraph=True
    )
    assert get_call_counts(step)[0] >= 4, get_explanation(step)


@pytest.mark.parametrize("name", OPAQUE_STORES)
def test_opaque_state_runs_eagerly_with_a_reason(name):
    holder, read, write = OPAQUE_STORES[name](1)
    with pytest.warns(CompileWarning) as caught:
        step = assert_matches_eager_after_changes(lambda x: x * read(holder), [lambda: write(5)])
    assert get_call_counts(step)[0] == 0
    assert str(caught[0].message).partition("eagerly: ")[2] in get_explanation(step)
    step = anygrad.compile(lambda x: x * read(holder), fullgraph=True)
    with pytest.raises(CompileError):
        [step(anygrad.ones(2)) for _ in range(2)]


@pytest.mark.parametrize("seed", range(40))
def test_randomly_nested_state_matches_eager(seed):
    """Nest a store in containers, then change the store or replace the content of a container."""
    generator = random.Random(seed)
    stores = CONTAINERS | GUARDED_STORES | OPAQUE_STORES
    names = [generator.choice([*stores]), *generator.choices([*CONTAINERS], k=seed % 3 + 1)]
    # A function that a class holds would be read as a bound method, so each level is in a tuple.
    holder, reads, writes = 1, [], []
    for name in names:
        holder, read, write = stores[name]((holder,) if reads else holder)
        reads.insert(0, read)
        writes.append(write)

    def apply_scale(x):
        value = (holder,)
        for read in reads:
            value = read(value[0])
        return x * value

    def replace_store():
        new_holder, _, write = stores[names[0]](3)
        writes[0] = write
        writes[1]((new_holder,))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CompileWarning)
        changes = [lambda: writes[0](5), replace_store, lambda: writes[0](7)]
        assert_matches_eager_after_changes(apply_scale, changes, call_count=4)


@pytest.mark.parametrize(
    "create_reference", [weakref.ref, lambda box: weakref.WeakSet([box]).__len__]
)
def test_guards_do_not_keep_a_weak_referent_alive(create_reference):
    boxes = [Box()]
    reference = create_reference(boxes[0])
    assert_matches_eager_after_changes(
        lambda x: x * bool(reference()), [lambda: (boxes.clear(), gc.collect())], fullgraph=True
    )


def test_attribute_of_an_enum_argument_is_guarded():
    member, read, write = CONTAINERS["in_enum_member"](1)
    step = anygrad.compile(lambda x, modes: x * read(modes[0]), fullgraph=True)
    for value in (1, 5):
        write(value)
        assert [step(anygrad.ones(()), (member,)).item() for _ in range(4)] == [value] * 4
    assert get_call_counts(step) == (4, 4)


@pytest.mark.parametrize("holder_type", ["slots", "module", "class"])
def test_missing_attribute_is_guarded(holder_type):
    holder, read, write = CONTAINERS[f"{holder_type}-dot"](1)
    del holder.scale

    def apply_scale(x):
        try:
            return x * read(holder)
        except AttributeError:
            return x

    assert_matches_eager_after_changes(apply_scale, [lambda: write(5)], fullgraph=True)


NAMESPACE_FACTORIES = {
    "class": lambda: type("Config", (), {}),
    "module": lambda: types.ModuleType("config"),
}


@pytest.mark.parametrize("namespace_type", NAMESPACE_FACTORIES)
@pytest.mark.parametrize("member", ["private", "added", "c_function", "nested_class"])
def test_member_with_a_computed_name_is_guarded(namespace_type, member):
    config, nested = NAMESPACE_FACTORIES[namespace_type](), type("Nested", (), {"scale": 1})
    config._scale, config.function, config.Nested = 1, math.sqrt, nested
    name, read, mutate_state = {
        "private": ("_scale", float, (config, "_scale", 5)),
        "added": ("scale", float, (config, "scale", 5)),
        "c_function": ("function", lambda function: function(4), (config, "function", math.exp)),
        "nested_class": ("Nested", lambda cls: cls.scale, (nested, "scale", 5)),
    }[member]
    assert_matches_eager_after_changes(
        lambda x: x * read(getattr(config, name, 1)),
        [lambda: setattr(*mutate_state)],
        fullgraph=True,
    )


def test_library_function_with_a_computed_name_is_guarded(monkeypatch):
    name = "cbrt"
    assert_matches_eager_after_changes(
        lambda x: x * getattr(math, name)(8),
        [lambda: monkeypatch.setattr(math, name, math.log2)],
        fullgraph=True,
    )


@pytest.mark.parametrize("get_member", [lambda cls: cls["A"], lambda cls: cls(1), min])
def test_attribute_of_an_enum_member_is_guarded(get_member):
    task_type = enum.Enum("Task", "A")
    member = task_type["A"]
    member.weight = 1
    mutate_state = functools.partial(setattr, member, "weight", 5)
    assert_matches_eager_after_changes(
        lambda x: x * get_member(task_type).weight, [mutate_state], fullgraph=True
    )


@pytest.mark.parametrize("wrap", [lambda member: (member,), lambda member: {member: 0}])
def test_enum_member_inside_a_constant_is_guarded(wrap):
    member = enum.IntEnum("Task", "A").A
    member.weight, members = 1, wrap(member)
    mutate_state = functools.partial(setattr, member, "weight", 5)
    assert_matches_eager_after_changes(
        lambda x: x * min(members).weight, [mutate_state], fullgraph=True
    )


def test_new_method_overload_invalidates_the_trace():
    class Scaler:
        @functools.singledispatchmethod
        def get_scale(self, value):
            return 1

    scaler = Scaler()
    mutate_state = functools.partial(vars(Scaler)["get_scale"].register, int, lambda self, value: 5)
    assert_matches_eager_after_changes(
        lambda x: x * scaler.get_scale(0), [mutate_state], fullgraph=True
    )


def test_replaced_instance_dict_invalidates_the_trace():
    class Proxy(Box):
        def __getattr__(self, name):
            raise AttributeError(name)

    proxy = Proxy(1)
    mutate_state = functools.partial(setattr, proxy, "__dict__", {"scale": 5})
    assert_matches_eager_after_changes(lambda x: x * proxy.scale, [mutate_state], fullgraph=True)


def test_import_that_failed_is_guarded(monkeypatch):
    def apply_scale(x):
        try:
            import optional_test_module  # noqa: F401
        except ImportError:
            return x
        return x * 5

    mutate_state = functools.partial(monkeypatch.setitem, sys.modules, "optional_test_module", math)
    assert_matches_eager_after_changes(apply_scale, [mutate_state], fullgraph=True)


def test_message_of_an_exception_is_guarded():
    error = ValueError(1)
    mutate_state = functools.partial(setattr, error, "args", (5,))
    assert_matches_eager_after_changes(
        lambda x: x * int(str(error)), [mutate_state], fullgraph=True
    )


@pytest.mark.parametrize("read", [lambda view: view.base[1], lambda view: view.flags.writeable])
def test_base_and_flags_of_an_array_are_guarded(read):
    base = np.ones(2)
    view = base[:1]

    def mutate_state():
        base[1], view.flags.writeable = 5, False

    assert_matches_eager_after_changes(
        lambda x: x * float(read(view)), [mutate_state], fullgraph=True
    )


@pytest.mark.parametrize("create_owner", [NAMESPACE_FACTORIES["class"], lambda: lambda: None])
def test_annotations_are_guarded(create_owner):
    owner = create_owner()
    annotations = owner.__annotations__ = {"a": int}
    assert_matches_eager_after_changes(
        lambda x: x * len(typing.get_type_hints(owner)), [lambda: annotations.update(b=int)]
    )


def test_generator_created_in_the_call_compiles_only_with_a_seed():
    x = anygrad.ones(1)
    seeded = anygrad.compile(lambda seed: x * random.Random(seed).random(), fullgraph=True)
    for seed in (1, 1, 1, 1, 1, 2):
        assert seeded(seed).item() == pytest.approx(random.Random(seed).random())
    unseeded = anygrad.compile(lambda: x * random.Random().random(), fullgraph=True)
    with pytest.raises(CompileError, match="operating system"):
        [unseeded() for _ in range(3)]
