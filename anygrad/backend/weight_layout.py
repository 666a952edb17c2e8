"""The memory order of weights, for backends that have one."""

from anygrad.backend.namespace import Shape


def prefers_column_major(shape: Shape) -> bool:
    """Return whether an `(out, in)` weight should be stored as `(in, out)`.

    Each input feature's weights are then contiguous, which is how a sparse matmul reads them.
    """
    return len(shape) == 2 and shape[1] >= max(512, 2 * shape[0])
