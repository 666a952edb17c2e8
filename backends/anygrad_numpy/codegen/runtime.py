"""Runs command lists, and distributes the tasks of their kernels over a thread pool.

The workers are native threads, so they never need the GIL. They spin while jobs arrive, and block
on a lock when idle. Each parallel kernel wakes the workers that it can use, but never waits for one
to wake: the caller runs every unclaimed chunk itself.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from anygrad.backend.config import settings
from anygrad.core.context import disable_tracing
from anygrad_numpy.codegen import jit

_MAX_KERNEL_POINTERS = 1024  # Per kernel. The lowering and fusion limits keep loops far below this.
_METH_O = 8  # CPython's flag for a builtin with one argument.
_SPINS_BEFORE_SLEEP = 40_000  # About a millisecond, which spans the gaps between eager kernels.
_MAX_WORKER_COUNT = 1024
_WORKER_STACK_BYTES = 8 * 2**20  # Kernels keep their packed blocks on the stack.
_MIN_CYCLES_TO_RELEASE_GIL = 20_000


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _make_builtin_function(address: int) -> Callable[[Any], bool]:
    """Wrap `address` as a one-argument builtin, which is five times faster to call than ctypes."""
    definition = _MethodDef(b"run", address, _METH_O, None)
    create_function = _get_python_api_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    # Passing `definition` as `self` keeps it alive as long as the function.
    return create_function(ctypes.addressof(definition), definition, None)


def _get_python_api_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    return ctypes.PYFUNCTYPE(result_type, *argument_types)((name, ctypes.pythonapi))


def _get_python_api_address(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


def _start_native_thread(address: int) -> bool:
    """Call the function at `address` on a new thread, and return whether the thread started.

    A `threading.Thread` is a coroutine under gevent, and cannot start during interpreter shutdown.
    """
    start_thread = _get_python_api_function(
        "PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
    )
    set_stack_size = _get_python_api_function(
        "PyThread_set_stacksize", ctypes.c_int, ctypes.c_size_t
    )
    previous_stack_bytes = _get_python_api_function("PyThread_get_stacksize", ctypes.c_size_t)()
    try:
        set_stack_size(_WORKER_STACK_BYTES)
        return bool(start_thread(address, None) != -1)
    finally:
        set_stack_size(previous_stack_bytes)


class Runtime:
    """The native runtime. `run(arrays)` executes a `CommandList`; non-zero means failure."""

    def __init__(self) -> None:
        is_x86 = jit.get_host_cpu().triple.startswith("x86")
        pause = "void @llvm.x86.sse2.pause()" if is_x86 else "void @llvm.aarch64.isb(i32 15)"
        source = Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
            pause=f"call {pause}",
            declaration=f"declare {pause.replace(' 15', '')}",
            tuple_header=tuple.__basicsize__,
            object_header=object.__basicsize__,
            max_pointers=_MAX_KERNEL_POINTERS,
            to_bool=_get_python_api_address("PyBool_FromLong"),
            allocate_lock=_get_python_api_address("PyThread_allocate_lock"),
            acquire_lock=_get_python_api_address("PyThread_acquire_lock"),
            release_lock=_get_python_api_address("PyThread_release_lock"),
            max_workers=_MAX_WORKER_COUNT,
            max_spins=_SPINS_BEFORE_SLEEP,
        )
        self._engine = jit.compile_module(source, jit.get_host_cpu(), is_process_specific=True)
        # A worker may still be spinning in this code when the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))
        self.run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object)(
            self._engine.get_function_address("run")
        )
        self.run_holding_gil = _make_builtin_function(
            self._engine.get_function_address("run_as_builtin")
        )
        self._worker_address = self._engine.get_function_address("run_worker")
        self._reset_native_state = ctypes.CFUNCTYPE(None)(
            self._engine.get_function_address("reset_state")
        )
        self._worker_limit = ctypes.c_int64.from_address(
            self._engine.get_global_value_address("worker_limit")
        )
        self._reset_thread_pool()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_thread_pool)

    def _reset_thread_pool(self) -> None:
        self._reset_native_state()
        self._worker_count, self._thread_count = 0, 1
        self._resize_lock = threading.Lock()

    def get_run_function(self, estimated_cycles: int) -> Callable[[Any], int]:
        """Return `run`, or `run_holding_gil` if releasing the GIL would cost more than it gains."""
        return self.run if estimated_cycles >= _MIN_CYCLES_TO_RELEASE_GIL else self.run_holding_gil

    def resize_thread_pool(self) -> None:
        """Match the pool to `settings.thread_count`. Call this before a parallel command list."""
        thread_count = settings.thread_count
        if thread_count == self._thread_count:
            return
        with disable_tracing(), self._resize_lock:
            self._worker_limit.value = worker_limit = min(thread_count - 1, _MAX_WORKER_COUNT)
            # If a thread cannot start, the others run its chunks.
            while self._worker_count < worker_limit and _start_native_thread(self._worker_address):
                self._worker_count += 1
            self._thread_count = thread_count


@cache
def get_runtime() -> Runtime:
    return Runtime()
