"""Hooks that abort all ranks when one fails. The launcher handles a rank killed by a signal."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

_OUTPUT_FLUSH_DELAY_SECONDS = 0.2
_MONITORING_TOOL_IDS = (4, 3, 5, 2, 1, 0)  # The IDs that Python reserves come last.
_PMI_VARIABLES = ("PMI_RANK", "PMI_SIZE")
_HOOKS_INSTALLED_VARIABLE = "ANYGRAD_ABORT_HOOKS_INSTALLED"


class DistError(RuntimeError):
    """Raised if the ranks make different calls, a rank exits early, or a wait times out."""


def install_early_abort_hooks() -> None:
    """Install the hooks on import: MPICH's launcher ignores a failure before `MPI_Init`."""
    if os.environ.get("PMI_SIZE", "1") != "1" and _HOOKS_INSTALLED_VARIABLE not in os.environ:
        # A rank's subprocesses inherit PMI_SIZE, but are not ranks.
        os.environ[_HOOKS_INSTALLED_VARIABLE] = "1"
        install_abort_hooks()


def install_abort_hooks() -> None:
    """Abort all ranks on an uncaught exception or a non-zero exit status."""
    if getattr(sys.excepthook, "__module__", None) == __name__:
        return
    previous_excepthook, pid = sys.excepthook, os.getpid()

    def abort_job(cause: str, status: int) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if os.getpid() != pid or (mpi is not None and mpi.Is_finalized()):
            return
        communicator = mpi.COMM_WORLD if mpi is not None and mpi.Is_initialized() else None
        rank, world_size = (
            (communicator.rank, communicator.size)
            if communicator
            else map(os.environ.get, _PMI_VARIABLES)
        )
        with suppress(OSError, ValueError):  # A stream may be closed.
            sys.stderr.write(f"rank {rank} of {world_size} {cause}; aborting the job\n")
            sys.stderr.flush()
            sys.stdout.flush()
        time.sleep(_OUTPUT_FLUSH_DELAY_SECONDS)  # An abort can discard unforwarded output.
        if communicator:
            communicator.Abort(status)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)  # The launcher detects termination by a signal.

    def handle_exception(
        exception_type: type[BaseException], error: BaseException, traceback: Any
    ) -> None:
        try:
            previous_excepthook(exception_type, error, traceback)
        finally:
            abort_job(f"raised {exception_type.__name__}", 1)

    def abort_on_failure_status(code: Any) -> None:
        if code not in (None, 0):
            abort_job(f"raised SystemExit({code!r})", code if isinstance(code, int) else 1)

    sys.excepthook = handle_exception
    _report_uncaught_exit(abort_on_failure_status)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


if sys.version_info >= (3, 12):

    def _report_uncaught_exit(on_exit: Callable[[Any], None]) -> None:
        """Detect `SystemExit` as it unwinds the outermost frame. `sys.excepthook` never gets it."""

        def on_unwind(code: object, offset: int, error: BaseException) -> None:
            if isinstance(error, SystemExit) and not sys._getframe(1).f_back and _is_main_thread():
                on_exit(error.code)

        tool_id = next(
            candidate
            for candidate in _MONITORING_TOOL_IDS
            if sys.monitoring.get_tool(candidate) is None
        )
        event = sys.monitoring.events.PY_UNWIND
        sys.monitoring.use_tool_id(tool_id, "anygrad")
        sys.monitoring.register_callback(tool_id, event, on_unwind)
        sys.monitoring.set_events(tool_id, event)

else:

    def _report_uncaught_exit(on_exit: Callable[[Any], None]) -> None:
        """Patch `sys.exit` to raise a subclass that detects when it is uncaught.

        The interpreter reads the `code` of an uncaught `SystemExit` with no Python frame active.
        """

        class ObservedExit(SystemExit):
            def __getattribute__(self, name: str) -> Any:
                value = super().__getattribute__(name)
                if name == "code" and sys._getframe().f_back is None:
                    on_exit(value)
                return value

        def raise_system_exit(status: Any = None, /) -> NoReturn:
            # `threading.excepthook` ignores `SystemExit`, but prints a subclass.
            exception_type = ObservedExit if _is_main_thread() else SystemExit
            raise exception_type() if status is None else exception_type(status)

        sys.exit = raise_system_exit
