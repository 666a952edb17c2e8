"""A single op that eager mode runs as generated code."""

import numpy as np
import pytest

from anygrad_numpy.codegen import single_op

pytestmark = pytest.mark.backends("numpy")


def test_reentrant_native_call_does_not_block():
    x = np.ones(5)
    call = single_op.NativeCall(
        single_op.make_single_op_graph("add", [(x.shape, x.dtype, x.strides)], 1.0, (5,))
    )
    # The nested call finds no idle runner, as in a child process forked during a call.
    call._idle_runners[:] = [lambda x: call(x)]
    assert call(x)[0].tolist() == [2] * 5
