"""Ways to hold, read and change Python state, for tests that compare compiled with eager.

A container takes a value and returns `(holder, read, write)`. `read(holder)` gives the value and
`write(value)` replaces it. Each `read` gets its holder as an argument, so containers nest.
"""

import abc
import array
import collections
import contextvars
import ctypes
import dataclasses
import datetime
import enum
import functools
import heapq
import io
import json
import logging
import mmap
import operator
import os
import queue
import re
import string
import sys
import threading
import time
import types
import weakref

import numpy as np

KEY = "scale"


class Box:
    def __init__(self, scale=None):
        self.scale = scale

    def get_scale(self):
        return self.scale


class SlottedBox:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


@dataclasses.dataclass
class DataBox:
    scale: object


class Descriptor:
    def __init__(self, stored):
        self.stored = stored

    def __get__(self, instance, owner):
        return self.stored


def create_class(name="Holder", bases=(), **members):
    return type(name, bases, members)


def bind_attribute(target, name=KEY):
    return functools.partial(setattr, target, name)


def bind_item(target, key=KEY):
    return functools.partial(operator.setitem, target, key)


def call_function(function):
    return function()


def read_attribute(holder):
    return holder.scale


def read_item(holder):
    return holder["scale"]


def read_first(holder):
    return next(iter(holder))


def create_module(value):
    module = types.ModuleType("settings")
    module.scale = value
    return module


def create_local(value):
    local = threading.local()
    local.scale = value
    return local


def create_function(value):
    def do_nothing():
        pass

    do_nothing.scale = value
    return do_nothing


OBJECTS = {
    "instance": Box,
    "slots": SlottedBox,
    "dataclass": DataBox,
    "namespace": lambda value: types.SimpleNamespace(scale=value),
    "class": lambda value: create_class(scale=value),
    "module": create_module,
    "thread_local": create_local,
    "function": create_function,
}

# Each takes an object with a `scale` attribute, and returns `(holder, read)`.
ATTRIBUTE_ACCESSORS = {
    "dot": lambda obj: (obj, read_attribute),
    "getattr": lambda obj: (obj, lambda holder: getattr(holder, KEY)),
    "attrgetter": lambda obj: ((operator.attrgetter(KEY), obj), lambda pair: pair[0](pair[1])),
    "partial_getattr": lambda obj: (functools.partial(getattr, obj, KEY), call_function),
    "cached_getter": lambda obj: (functools.cache(lambda: obj), lambda get: get().scale),
    "lru_getter": lambda obj: (functools.lru_cache(4)(lambda key: obj), lambda get: get(1).scale),
}

MAPPINGS = {
    "dict": lambda value: {KEY: value},
    "ordered": lambda value: collections.OrderedDict(scale=value),
    "default": lambda value: collections.defaultdict(list, scale=value),
    "user": lambda value: collections.UserDict(scale=value),
    "chain": lambda value: collections.ChainMap({KEY: value}, {}),
}

# Each takes a mapping with a "scale" key, and returns `(holder, read)`.
ITEM_ACCESSORS = {
    "subscript": lambda d: (d, read_item),
    "bound_get": lambda d: (d.get, lambda get: get(KEY)),
    "bound_getitem": lambda d: (d.__getitem__, lambda get: get(KEY)),
    "values": lambda d: (d.values(), read_first),
    "items": lambda d: (d.items(), lambda items: dict(items)[KEY]),
    "mappingproxy": lambda d: (types.MappingProxyType(d), read_item),
    "itemgetter": lambda d: (functools.partial(operator.itemgetter(KEY), d), call_function),
    "methodcaller": lambda d: (
        functools.partial(operator.methodcaller("get", KEY), d),
        call_function,
    ),
    "map": lambda d: (d, lambda holder: read_first(map(holder.get, [KEY]))),
}


def make_container_factory(create, access, bind):
    def create_container(value):
        target = create(value)
        return *access(target), bind(target)

    return create_container


def hold_in_list(value):
    items = [value]
    return items, lambda holder: holder[-1], items.append


def hold_in_deque(value):
    items = collections.deque([value], maxlen=1)
    return items, lambda holder: holder[0], items.append


def hold_in_closure(value):
    def write_value(new_value):
        nonlocal value
        value = new_value

    return lambda: value, call_function, write_value


def hold_in_default(value):
    def get_value(scale=value):
        return scale

    return (
        get_value,
        call_function,
        lambda new_value: setattr(get_value, "__defaults__", (new_value,)),
    )


def hold_in_keyword_default(value):
    def get_value(*, scale=value):
        return scale

    return get_value, call_function, bind_item(get_value.__kwdefaults__)


def hold_in_partial_keyword(value):
    function = functools.partial(lambda scale: scale, scale=value)
    return function, call_function, bind_item(function.keywords)


def hold_in_globals(value):
    namespace = {"scale": value}
    return eval("lambda: scale", namespace), call_function, bind_item(namespace)


def hold_in_cell(value):
    cell = types.CellType(value)
    return cell, lambda holder: holder.cell_contents, bind_attribute(cell, "cell_contents")


def hold_in_context_variable(value):
    variable = contextvars.ContextVar(KEY, default=value)
    return variable, lambda holder: holder.get(), variable.set


def hold_in_cleared_cache(value):
    box = Box(value)
    getter = functools.cache(box.get_scale)

    def write_value(new_value):
        box.scale = new_value
        getter.cache_clear()

    return getter, call_function, write_value


def hold_in_cached_property(value):
    holder = create_class(scale=functools.cached_property(lambda self: value))()
    return holder, read_attribute, bind_attribute(holder)


def hold_in_c_property(value):
    holder = create_class(scale=property(operator.attrgetter("hidden")))()
    holder.hidden = value
    return holder, read_attribute, bind_attribute(holder, "hidden")


def hold_in_descriptor(value):
    descriptor = Descriptor(value)
    return create_class(scale=descriptor)(), read_attribute, bind_attribute(descriptor, "stored")


def hold_in_fallback(value):
    table = {KEY: value}
    return create_class(__getattr__=lambda _, name: table[name])(), read_attribute, bind_item(table)


def hold_in_module_fallback(value):
    module, table = types.ModuleType("settings"), {KEY: value}
    module.__getattr__ = lambda name: table[name] if name in table else getattr(None, name)
    return module, read_attribute, bind_item(table)


def hold_in_metaclass(value):
    metaclass = create_class("Meta", (type,), scale=value)
    return metaclass("Holder", (), {}), read_attribute, bind_attribute(metaclass)


def hold_in_swapped_class(value):
    holder = create_class(scale=value)()
    return holder, read_attribute, lambda x: setattr(holder, "__class__", create_class(scale=x))


def hold_in_swapped_base(value):
    root = create_class()
    cls = create_class(bases=(create_class(bases=(root,), scale=value),))

    def write_value(new_value):
        cls.__bases__ = (create_class(bases=(root,), scale=new_value),)

    return cls(), read_attribute, write_value


def hold_in_override(value):
    cls = create_class(bases=(create_class(get_scale=lambda self: value),))

    def write_value(new_value):
        cls.get_scale = lambda self: new_value

    return cls(), lambda holder: holder.get_scale(), write_value


def hold_in_enum_member(value):
    member = enum.IntEnum("Mode", "TRAIN").TRAIN
    member.scale = value
    return member, read_attribute, bind_attribute(member)


def hold_behind_weak_reference(value):
    box = Box(value)
    return weakref.ref(box), lambda reference: reference().scale, bind_attribute(box)


def hold_behind_weak_proxy(value):
    box = Box(value)
    return weakref.proxy(box), read_attribute, bind_attribute(box)


def hold_behind_weak_method(value):
    box = Box(value)
    return weakref.WeakMethod(box.get_scale), lambda method: method()(), bind_attribute(box)


def hold_in_weak_dict(value):
    box = Box(value)
    table = weakref.WeakValueDictionary(box=box)
    return table, lambda holder: holder["box"].scale, bind_attribute(box)


def hold_in_default_factory(value):
    table = collections.defaultdict(lambda: value)

    def write_value(new_value):
        table.clear()
        table.default_factory = lambda: new_value

    return table, read_item, write_value


def hold_in_exception(value):
    error = ValueError(value)
    return error, lambda holder: holder.args[0], lambda x: setattr(error, "args", (x,))


def hold_in_cached_builtin(value):
    getter = functools.cache(dict)
    getter()[KEY] = value
    return getter, lambda holder: holder()[KEY], bind_item(getter())


def hold_in_evicted_cache(value):
    box = Box(value)
    getter = functools.lru_cache(1)(lambda key: box.scale)

    def write_value(new_value):
        box.scale = new_value
        getter("other")

    return getter, lambda holder: holder(KEY), write_value


def hold_in_object_array(value):
    box = Box(value)
    return np.array([box]), lambda holder: holder[0].scale, bind_attribute(box)


def hold_in_array_like(value):
    holder = create_class(__array__=lambda self, *args, **kwargs: np.ones(2))()
    holder.scale = value
    return holder, read_attribute, bind_attribute(holder)


def hold_in_class_default(value):
    holder = create_class(scale=value)()
    holder.unused = None

    def write_value(new_value):
        vars(holder).clear()  # The number of attributes stays the same.
        holder.scale = new_value

    return holder, read_attribute, write_value


def hold_in_new_initializer(value):
    cls = create_class(scale=value)

    def write_value(new_value):
        cls.__init__ = lambda self: setattr(self, KEY, new_value)

    return cls, lambda holder: holder().scale, write_value


def hold_in_dispatch_table(value):
    function = functools.singledispatch(lambda key: value)
    return function, lambda holder: holder(1), lambda x: function.register(int, lambda key: x)


CONTAINERS = {
    **{
        f"{name}-{accessor}": make_container_factory(create, access, bind_attribute)
        for name, create in OBJECTS.items()
        for accessor, access in ATTRIBUTE_ACCESSORS.items()
    },
    **{
        f"{name}-{accessor}": make_container_factory(create, access, bind_item)
        for name, create in MAPPINGS.items()
        for accessor, access in ITEM_ACCESSORS.items()
    },
    **{
        name.removeprefix("hold_"): create_container
        for name, create_container in list(globals().items())
        if name.startswith("hold_")
    },
}
"""Containers of any value. A function that reads one compiles."""


def store_in_array(create):
    def create_store(value):
        items = create(value)
        return items, lambda holder: int(holder[0]), bind_item(items, 0)

    return create_store


def store_in_environment(read):
    def create_store(value):
        write_value = lambda x: os.environ.update(ANYGRAD_TEST_SCALE=str(x))  # noqa: E731
        write_value(value)
        return "ANYGRAD_TEST_SCALE", lambda name: int(read(name)), write_value

    return create_store


def store_in_logger(read):
    def create_store(value):
        logger = logging.getLogger("anygrad_tests.state")
        logger.setLevel(value)
        return logger, read, logger.setLevel

    return create_store


def store_as_flag(create, is_set, set_flag, clear_flag):
    """A flag holds only whether the value is over 1."""

    def create_store(value):
        flag = create()
        return flag, lambda holder: 1 + is_set(holder), lambda x: (
            set_flag(flag) if x > 1 else clear_flag(flag)
        )  # fmt: skip

    return create_store


def store_as_queue_size(create):
    def create_store(value):
        items = create()
        return items, lambda holder: holder.qsize(), items.put

    return create_store


def store_in_structured_row(value):
    table = np.array([(value,)], [(KEY, int)])
    return table[0], lambda row: int(row["scale"]), bind_item(table[KEY], 0)


def store_in_code(value):
    function = eval(f"lambda: {value}")
    return (
        function,
        call_function,
        lambda x: setattr(function, "__code__", eval(f"lambda: {x}").__code__),
    )


def store_in_class_name(value):
    cls = create_class("x" * value)
    return cls, lambda holder: len(holder.__name__), lambda x: setattr(cls, "__name__", "x" * x)


def store_in_template(value):
    template = string.Template(str(value))
    write_value = bind_attribute(template, "template")
    return template, lambda holder: int(holder.substitute()), lambda x: write_value(str(x))


def store_behind_format(value):
    box = Box(value)
    return box, lambda holder: int("{0.scale}".format(holder)), bind_attribute(box)  # noqa: UP030, UP032


def store_behind_repr(value):
    namespace = types.SimpleNamespace(amount=value)
    return (
        namespace,
        lambda holder: int(re.sub(r"\D", "", repr(holder))),
        bind_attribute(namespace, "amount"),
    )


def store_behind_json(value):
    table = {KEY: value}
    return table, lambda holder: json.loads(json.dumps(holder))[KEY], bind_item(table)


def store_in_heap(value):
    heap = [value]
    return heap, lambda holder: heapq.nlargest(1, holder)[0], lambda x: heapq.heapreplace(heap, x)


def store_in_sys(value):
    sys.anygrad_test_scale = value
    return sys, lambda module: module.anygrad_test_scale, bind_attribute(sys, "anygrad_test_scale")


def store_as_recursion_limit(value):
    sys.setrecursionlimit(2000 + value)
    return None, lambda _: sys.getrecursionlimit(), lambda x: sys.setrecursionlimit(2000 + x)


GUARDED_STORES = {
    "ndarray": store_in_array(lambda value: np.array([value])),
    "object_array": store_in_array(lambda value: np.array([value], object)),
    "array": store_in_array(lambda value: array.array("i", [value])),
    "bytearray": store_in_array(lambda value: bytearray([value])),
    "memoryview": store_in_array(lambda value: memoryview(bytearray([value]))),
    "getenv": store_in_environment(lambda name: os.getenv(name)),
    "environ_get": store_in_environment(lambda name: os.environ.get(name, "0")),
    "environ_copy": store_in_environment(lambda name: os.environ.copy()[name]),
    "logger_level": store_in_logger(lambda logger: logger.level),
    "logger_effective_level": store_in_logger(lambda logger: logger.getEffectiveLevel()),
    "logger_is_enabled": store_in_logger(lambda logger: 1 + logger.isEnabledFor(2)),
    "logger_by_name": store_in_logger(lambda _: logging.getLogger("anygrad_tests.state").level),
    "event": store_as_flag(
        threading.Event, lambda event: event.is_set(), threading.Event.set, threading.Event.clear
    ),
    "lock": store_as_flag(
        threading.Lock,
        lambda lock: lock.locked(),
        lambda lock: lock.acquire(blocking=False),
        lambda lock: lock.locked() and lock.release(),
    ),
    "abstract_class": store_as_flag(
        lambda: abc.ABCMeta("Marker", (), {}),
        lambda cls: isinstance(1, cls),
        lambda cls: cls.register(int),
        None,
    ),
    "set": store_as_flag(set, lambda items: KEY in items, lambda items: items.add(KEY), set.clear),
    "queue": store_as_queue_size(queue.Queue),
    "simple_queue": store_as_queue_size(queue.SimpleQueue),
    "structured_row": store_in_structured_row,
    "code": store_in_code,
    "class_name": store_in_class_name,
    "template": store_in_template,
    "format": store_behind_format,
    "repr": store_behind_repr,
    "json": store_behind_json,
    "heap": store_in_heap,
    "sys": store_in_sys,
    "recursion_limit": store_as_recursion_limit,
}
"""Containers of a small positive int. A function that reads one compiles."""


def store_in_c_integer(value):
    number = ctypes.c_int(value)
    return number, lambda holder: holder.value, bind_attribute(number, "value")


def store_in_mapped_memory(value):
    memory = mmap.mmap(-1, 1)
    memory[0] = value
    return memory, lambda holder: holder[0], bind_item(memory, 0)


def store_in_stream(value):
    stream = io.StringIO("x" * value)
    return stream, lambda holder: len(holder.getvalue()), lambda x: stream.writelines("x" * 9)


def store_in_iterator(value):
    box = Box(value)
    return iter(box.get_scale, None), next, bind_attribute(box)


def store_behind_eval(value):
    box = Box(value)
    return box, lambda holder: eval("holder.scale"), bind_attribute(box)


def store_behind_clock(read_clock):
    def create_store(value):
        box = Box(value)
        return box, lambda holder: holder.scale * bool(read_clock()), bind_attribute(box)

    return create_store


OPAQUE_STORES = {
    "ctypes": store_in_c_integer,
    "mmap": store_in_mapped_memory,
    "stream": store_in_stream,
    "iterator": store_in_iterator,
    "eval": store_behind_eval,
    "partial_clock": store_behind_clock(functools.partial(time.time)),
    "callback_clock": store_behind_clock(lambda: next(iter(time.monotonic, None))),
    "date": store_behind_clock(lambda: datetime.date.today()),
    "numpy_clock": store_behind_clock(lambda: np.datetime64("now")),
    "file_status": store_behind_clock(lambda: os.path.exists(__file__)),
}
"""Containers of a small positive int. A function that reads one runs eagerly."""
