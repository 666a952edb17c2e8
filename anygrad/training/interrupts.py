"""Defers Ctrl-C (SIGINT) until the current step has finished."""

from __future__ import annotations

import signal
import threading
import time
import traceback
from types import FrameType
from typing import Self

from anygrad.utils.data import DataLoader

_LOADER_ITER_CODE = DataLoader.__iter__.__code__
_GRACE_PERIOD_SECONDS = 3.0


class InterruptHandler:
    """A context in which SIGINT sets `is_pending`. Inside a loader it also raises, which is safe.

    A second SIGINT after the grace period raises `KeyboardInterrupt` and sets `is_forced`. A custom
    signal handler is left installed. Distributed runs pass `interrupts_loader=False`, since they
    run collectives while loading.
    """

    def __init__(self, interrupts_loader: bool = True) -> None:
        self.is_pending = self.is_forced = self._is_installed = False
        self._signal_time, self._interrupts_loader = 0.0, interrupts_loader

    def __enter__(self) -> Self:
        self._is_installed = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._is_installed:
            signal.signal(signal.SIGINT, self._handle_signal)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._is_installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if not self.is_pending:
            self.is_pending, self._signal_time = True, time.monotonic()
            stack = traceback.walk_stack(frame)
            if self._interrupts_loader and any(
                stack_frame.f_code is _LOADER_ITER_CODE for stack_frame, _ in stack
            ):
                raise KeyboardInterrupt
        elif time.monotonic() - self._signal_time > _GRACE_PERIOD_SECONDS:
            self.is_forced = True
            raise KeyboardInterrupt
