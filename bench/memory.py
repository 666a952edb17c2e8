"""The resident memory of this process, from Linux's /proc."""

from __future__ import annotations

import ctypes
import gc
from pathlib import Path


def get_resident_bytes(field: str = "VmRSS") -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


class PeakMemoryTracker:
    """Tracks the peak resident memory above a baseline taken at construction."""

    def __init__(self) -> None:
        self.reset_peak()
        self.baseline_bytes = get_resident_bytes() if self._is_supported else 0

    def reset_peak(self) -> None:
        """Reset the kernel's high-water mark (VmHWM) to the current resident size."""
        gc.collect()
        try:
            with open("/proc/self/clear_refs", "w") as clear_refs:
                # Freed memory that glibc retains would be reused without being counted.
                if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                    malloc_trim(0)
                clear_refs.write("5")
        except OSError:
            self._is_supported = False
        else:
            self._is_supported = True

    def get_peak_growth(self) -> int | None:
        """Return the peak bytes above the baseline since `reset_peak`, or None if unsupported."""
        if not self._is_supported:
            return None
        return max(get_resident_bytes("VmHWM") - self.baseline_bytes, 0)
