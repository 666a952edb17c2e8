"""Classifies the calls and C objects that can be guarded. Any other forces eager execution."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from anygrad.compiler.tracing.guards.bytecode_analysis import NameUsage

_PURE_C_MODULES = {
    "builtins", "math", "cmath", "_operator", "operator", "itertools", "functools", "_functools",
    "collections", "_collections", "array", "_heapq", "_bisect", "_struct", "re", "_sre", "_abc",
    "_weakref", "weakref", "_json", "_string", "_statistics", "unicodedata", "binascii",
    "_codecs", "types", "typing", "_typing", "datetime", "_contextvars",
    "numpy", "pandas", "ml_dtypes",
}  # fmt: skip
_ALLOWED_FUNCTIONS = {
    "sys.intern", "posix.fspath", "nt.fspath", "posix._path_normpath", "nt._path_normpath",
    "posix._path_splitroot_ex", "nt._path_splitroot_ex", "_thread.RLock.acquire",
    "_thread.allocate_lock", "zlib.crc32", "zlib.adler32",
    *(f"_thread.{cls}.{name}" for cls in ("lock", "RLock")
      for name in ("__enter__", "__exit__", "release")),
    # Like `print`, these give the caller no input to compute with.
    "time.sleep", "gc.collect", "_warnings.warn", "_warnings._filters_mutated",
    "_warnings._filters_mutated_lock_held", "_warnings._acquire_lock", "_warnings._release_lock",
}  # fmt: skip
_IMPURE_FUNCTIONS = {
    "builtins.input", "builtins.eval", "builtins.exec", "builtins.breakpoint",
    "builtins.__import__", "builtins.type.__subclasses__", "_contextvars.copy_context",
    "functools._lru_cache_wrapper.cache_info", "functools._lru_cache_wrapper.cache_clear",
    "_weakref.getweakrefcount", "_weakref.getweakrefs", "numpy.fromfile", "numpy.ndarray.tofile",
}  # fmt: skip
_CLOCK_METHODS = ("now", "utcnow", "today")
_TIMESTAMP_CONSTRUCTORS = ("datetime64", "Timestamp", "to_datetime")
_C_READS = {
    "posix.getpid", "nt.getpid", "posix.getcwd", "nt.getcwd", "posix.cpu_count", "nt.cpu_count",
    "sys.getrecursionlimit", "sys.getswitchinterval", "gc.isenabled", "_thread.get_ident",
    "_thread.lock.locked", "_queue.SimpleQueue.qsize", "_queue.SimpleQueue.empty",
}  # fmt: skip

PYTHON_READS = {
    "os._Environ.__getitem__": "_Environ.get",
    "logging.Logger.isEnabledFor": "Logger.isEnabledFor",
    "logging.getLogger": "getLogger",
}
"""Reads with no side effect, each with the function in its module that a guard calls."""

UNSUPPORTED_PYTHON_FUNCTIONS = {
    "threading.Thread.start": "submits work to another thread",
    "concurrent.futures.thread.ThreadPoolExecutor.submit": "submits work to another thread",
    "importlib.import_module": "imports a module by a computed name",
    "pandas.core.common.random_state": "draws from np.random",
    "numpy._core._ufunc_config.geterr": "reads NumPy's error settings",
    "numpy._core.arrayprint.array2string": "reads NumPy's print options",
    "numpy._core.arrayprint.get_printoptions": "reads NumPy's print options",
}

_IMMUTABLE_TYPE_FLAG = 1 << 8
_DATA_PROTOCOLS = (
    "__call__", "__getitem__", "__len__", "__bool__", "__contains__", "__iter__", "__float__",
    "__int__", "__index__", "__add__", "__mul__", "__rmul__", "__get__", "__getattr__",
)  # fmt: skip


def get_qualified_name(builtin: Any) -> str:
    """Return the module, defining class and name of a C function or method."""
    name, owner = builtin.__name__, getattr(builtin, "__self__", None)
    if isinstance(owner, ModuleType):
        return f"{builtin.__module__ or owner.__name__}.{name}"
    classes = [*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__]
    for cls in filter(is_extension_type, classes):
        if name in vars(cls):
            return f"{cls.__module__}.{cls.__name__}.{name}"
    return f"{builtin.__module__ or 'builtins'}.{name}"  # A static method.


def is_repeatable_read(qualified_name: str) -> bool:
    """Return whether a guard may call this C function again, with no arguments."""
    return qualified_name in _C_READS


def is_allowed_call(callee: Any, qualified_name: str, caller_module: str) -> bool:
    """Return whether an impure C function gives no input to the traced code in this call."""
    if qualified_name in ("sys.exc_info", "sys.exception"):
        return caller_module == "contextlib"  # `ExitStack` only chains exceptions with it.
    owner = callee.__self__
    return callee.__name__ == "flush" and (owner is sys.stdout or owner is sys.stderr)


def describe_impurity(qualified_name: str) -> str | None:
    """Return why a C function cannot be traced, or None if it depends only on its arguments."""
    module, name = qualified_name.partition(".")[0], qualified_name.rpartition(".")[2]
    if qualified_name in _ALLOWED_FUNCTIONS:
        return None
    if module == "time" or (module == "datetime" and name in _CLOCK_METHODS):
        return "reads the clock"
    if module in ("io", "_io"):
        return "writes a file" if name.startswith(("write", "flush")) else "reads a file"
    if name == "urandom":
        return "draws random numbers from the operating system"
    if module == "_random":
        return "draws from Python's random module"
    if module in _PURE_C_MODULES and qualified_name not in _IMPURE_FUNCTIONS:
        return None
    return f"calls {qualified_name}, whose inputs cannot be guarded"


def may_read_clock(code: CodeType) -> bool:
    """Return whether `code` may ask NumPy or pandas for the time, as in `np.datetime64("now")`."""
    names = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
    return not (names.isdisjoint(_CLOCK_METHODS) or names.isdisjoint(_TIMESTAMP_CONSTRUCTORS))


def is_extension_type(cls: type) -> bool:
    """Return whether `cls` is implemented in C, so that its instances can hide state."""
    members = vars(cls)
    if is_immutable_type(cls):
        return True
    return (
        isinstance(members.get("__new__"), BuiltinFunctionType)
        or isinstance(members.get("__init__"), WrapperDescriptorType)
    ) and "_member_map_" not in members  # An enum borrows its data type's `__new__`.


def is_immutable_type(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def iterate_opaque_bases(cls: type) -> Iterator[type]:
    """Yield the C base classes of `cls` whose state the guard builder cannot read."""
    for base in filter(is_extension_type, cls.__mro__):
        is_lock = base.__module__ == "_thread" and base.__name__ in ("lock", "RLock")
        is_known = is_lock or base.__module__.partition(".")[0] in _PURE_C_MODULES
        # A C type with no module in its name claims to be in `builtins`.
        if not is_known or (base.__module__ == "builtins" and not is_immutable_type(base)):
            yield base


def has_untraceable_access(cls: type, name_usage: NameUsage) -> bool:
    """Return whether code can read an instance's C state without a profile event.

    A call of an ordinary C method has an event. An operator, a C attribute, a Cython method and
    a method that is passed as a callback have none.
    """
    for base in iterate_opaque_bases(cls):
        for name, member in vars(base).items():
            is_traceable = (
                isinstance(member, MethodDescriptorType) and name not in name_usage.passed_names
            )
            is_named = name in name_usage.attributes or name in name_usage.methods
            if name in _DATA_PROTOCOLS or (
                is_named
                and not is_traceable
                and not name.startswith("__")
                and inspect.getattr_static(cls, name) is member
            ):
                return True
    return False
