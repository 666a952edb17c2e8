"""Makes a `KeyboardInterrupt` during tracing or code generation reach the caller cleanly."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from anygrad.core.context import context
from anygrad.core.symbolic_scalars import random_state_lock

T = TypeVar("T")


def call_interruptibly(function: Callable[[], T]) -> T:
    """Call `function`, and raise any `KeyboardInterrupt` that Python could not propagate.

    Python discards an exception in a finalizer, a weak reference's callback or a garbage
    collector's callback, and a trace runs many of those. An interrupt in the profile hook can also
    skip an `__exit__`, so the thread's modes are restored here.
    """
    if threading.current_thread() is not threading.main_thread():  # It receives no signals.
        return function()
    modes = (context.tracer, context.grad_enabled, context.autocast)
    previous_hook = sys.unraisablehook
    reports: list[Any] = []
    try:
        try:
            sys.unraisablehook = reports.append  # A C function, which cannot be interrupted.
            return function()
        finally:
            sys.unraisablehook = previous_hook
            _forward_reports(reports)
    except KeyboardInterrupt:
        context.tracer, context.grad_enabled, context.autocast = modes
        with suppress(RuntimeError):  # Raised unless this thread holds the lock.
            random_state_lock.release()
        raise


def _forward_reports(reports: list[Any]) -> None:
    interrupt = None
    for report in reports:
        if isinstance(report.exc_value, KeyboardInterrupt):
            interrupt = report.exc_value
        else:
            sys.unraisablehook(report)
    if interrupt is not None:
        raise interrupt
