"""The native guard on the dtype, shape, strides and aliasing of arrays."""

import numpy as np
import pytest

from anygrad_numpy.codegen.tensor_guard import build_layout_check

pytestmark = pytest.mark.backends("numpy")

MEMORY = np.zeros(100, np.float32)


@pytest.mark.parametrize(
    ("array", "expected_mismatch"),
    [
        (np.ones((2, 3), np.float32), False),
        (MEMORY[34:40].reshape(2, 3), False),
        (MEMORY[60:66].reshape(2, 3), False),
        (MEMORY[35:41].reshape(2, 3), True),
        (MEMORY[59:65].reshape(2, 3), True),
        (np.ones((2, 3), np.int32), True),
        (np.ones((2, 3), ">f4"), True),
        (np.ones((3, 3), np.float32), True),
        (np.ones((2, 3, 1), np.float32), True),
        (np.ones((2, 3), np.float32, order="F"), True),
        (np.ones((2, 3), np.float32).view(np.recarray), True),
        (np.ones((), np.float32), True),
        (None, True),
    ],
)
def test_guard_accepts_only_equal_layouts_disjoint_from_mutated_arrays(array, expected_mismatch):
    first = np.ones((), np.int64)
    check = build_layout_check([first, np.ones((2, 3), np.float32)], [np.ones(4), MEMORY[40:60]])
    assert check.has_mismatch((*check.leading_args, first, array)) is expected_mismatch


def test_guard_detects_overlap_with_negative_strides():
    check = build_layout_check([np.ones(5, np.float32)[::-1]], [MEMORY[40:60]])
    assert check.has_mismatch((*check.leading_args, MEMORY[59:64][::-1]))
    assert not check.has_mismatch((*check.leading_args, MEMORY[60:65][::-1]))
