"""Asynchronous errors: bounds checks that fail on the device after the launching call returns."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, MutableSequence
from typing import Any, TypeVar

from anygrad.backend import Bounds

T = TypeVar("T")
_MAX_CALLS_IN_FLIGHT = 8192  # Well above the depth of the driver's launch queue.


class DeviceErrorState:
    """Counts the compiled calls of one device, and converts its error report into an exception.

    `report` is host memory in which a kernel writes the call id, the check id and the invalid
    value. `clear_device_flag` synchronizes the device and re-enables input mutations on it.
    """

    def __init__(self, report: MutableSequence[int], clear_device_flag: Callable[[], None]) -> None:
        self.error_report, self._clear_device_flag = report, clear_device_flag
        self._lock = threading.RLock()
        self.call_count = 0
        self.aborted_calls = range(0)  # The ids of the calls aborted by the latest error.
        self._check_ids: dict[Bounds, int] = {}
        self._undo_log: deque[tuple[int, Callable[..., None], Any]] = deque(
            maxlen=_MAX_CALLS_IN_FLIGHT
        )

    def get_check_id(self, bounds: Bounds) -> int:
        return self._check_ids.setdefault(bounds, len(self._check_ids))

    def on_failure(self, undo: Callable[..., None], *args: Any) -> None:
        self._undo_log.append((self.call_count, undo, args))

    def pop_error(self) -> Exception | None:
        """Return the pending error or None, after undoing the failed call and all later calls."""
        if not self.error_report[0]:
            return None
        self._clear_device_flag()
        call_id, check_id, value = self.error_report[:3]
        self.error_report[0], self.aborted_calls = 0, range(call_id, self.call_count + 1)
        while self._undo_log and self._undo_log[-1][0] >= call_id:
            _, undo, args = self._undo_log.pop()
            undo(*args)
        error = list(self._check_ids)[check_id].make_error(value)
        error.add_note(
            "This error was raised asynchronously by a compiled step on the GPU. That call and the "
            f"{len(self.aborted_calls) - 1} calls enqueued after it applied no updates."
        )
        return error

    def raise_pending_error(self) -> None:
        if self.error_report[0] and (error := self.pop_error()) is not None:
            raise error

    def wait_and_check_errors(self, wait: Callable[[], T]) -> T:
        """Call `wait` to synchronize, then raise any pending error or prune the undo log."""
        with self._lock:
            last_enqueued_call = self._undo_log[-1][0] if self._undo_log else 0
        result = wait()
        with self._lock:
            self.raise_pending_error()
            while self._undo_log and self._undo_log[0][0] <= last_enqueued_call:
                self._undo_log.popleft()
        return result
