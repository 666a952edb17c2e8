"""Runs the composite kernels with guard zones around every buffer."""

import numpy as np

from anygrad_numpy.kernels import eager

GUARD_BYTES = 4096
POISON = 0xFF  # As a float it is NaN, so a stray or uninitialised read shows in the result.


def install_guard_zones(monkeypatch):
    """Poison and surround eager kernels' buffers. Return the names of the ops as they run.

    Each call fails if a kernel writes outside its results and its workspace.
    """
    run_extern, op_names, allocations = eager.run_extern, [], []

    def allocate_guarded_bytes(size):
        memory = np.full(size + 2 * GUARD_BYTES + 64, POISON, np.uint8)
        start = GUARD_BYTES + -memory.ctypes.data % 64
        allocations.append((memory, start, start + size))
        return memory[start : start + size]

    def copy_to_guarded_memory(x):
        """Keep the strides, and poison the gaps between the elements."""
        x = np.asarray(x)
        low, high = np.lib.array_utils.byte_bounds(x)
        memory = allocate_guarded_bytes(high - low)
        copy = np.ndarray(x.shape, x.dtype, memory, x.ctypes.data - low, x.strides)
        copy[...] = x
        return copy

    def run_guarded(op, operands):
        op_names.append(op.name)
        copies = [copy_to_guarded_memory(x) for x in operands]
        results = run_extern(op, copies)
        for memory, start, stop in allocations:
            assert (memory[:start] == POISON).all() and (memory[stop:] == POISON).all(), op
        allocations.clear()
        np.testing.assert_equal(copies, list(operands))
        return results

    monkeypatch.setattr(eager, "allocate_aligned_bytes", allocate_guarded_bytes)
    monkeypatch.setattr(eager, "run_extern", run_guarded)
    return op_names
