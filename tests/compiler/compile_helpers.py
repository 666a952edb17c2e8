"""Decorators that turn a script into a test that compares compiled with eager results.

A script takes `compile` first, and yields tensors, numbers, None, or containers of those.
"""

import contextlib
import inspect
import io
import linecache
import re
import warnings

import numpy as np
import pytest

import anygrad
from anygrad import nn
from anygrad.compiler import CompileError, CompileWarning
from anygrad.nn import functional as F

WARMUP_CALL_COUNT = 6
"""The number of consecutive calls after which the last has certainly run compiled."""


def get_explanation(step):
    with contextlib.redirect_stdout(io.StringIO()):
        return step.explain()


def get_call_counts(step):
    """Return the number of compiled calls and the number of traces."""
    stats = step.get_stats()
    return stats.compiled_call_count, stats.trace_count


def call_with_random_inputs(step, *shapes, call_count=WARMUP_CALL_COUNT):
    """Yield the results of `call_count` calls on new random tensors."""
    for _ in range(call_count):
        yield step(*(anygrad.randn(shape) for shape in shapes))


def make_small_model(*hidden_layers):
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), *hidden_layers, nn.Linear(5, 2))


def make_training_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


BATCH_SHAPES = ((4, 3), (4, 2))
"""The shapes for a `make_training_step` of a `make_small_model`."""


def assert_matches_eager(script):
    """Assert equal results, no warning, and a cache hit for each compiled function."""

    def run_test(**parameters):
        compiled_steps = []

        def compile(function):
            compiled_steps.append(anygrad.compile(function, fullgraph=True))
            return compiled_steps[-1]

        _compare_with_eager(script, compile, parameters)
        assert compiled_steps
        for step in compiled_steps:
            assert get_call_counts(step)[0], get_explanation(step)

    return _make_test(script, run_test)


def assert_falls_back(reason):
    """Assert equal results and one warning with `reason`, and that `fullgraph=True` raises.

    If the script marks a line with `# reported`, the warning must name that line.
    """

    def decorate_script(script):
        def run_test(**parameters):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                _compare_with_eager(script, anygrad.compile, parameters)
            assert [warning.category for warning in caught] == [CompileWarning]
            message = str(caught[0].message)
            assert re.search(reason, message), message
            if "# reported" in inspect.getsource(script):
                path, line = re.search(r"eagerly: (.+?):(\d+) ", message).groups()
                assert "# reported" in linecache.getline(path, int(line)), message
            with pytest.raises(CompileError, match=reason):
                _collect_outputs(script, anygrad.compile(fullgraph=True), parameters)

        return _make_test(script, run_test)

    return decorate_script


def _make_test(script, run_test):
    run_test.__name__, run_test.__doc__ = script.__name__, script.__doc__
    run_test.__signature__ = inspect.Signature(
        list(inspect.signature(script).parameters.values())[1:]
    )
    return run_test


def _collect_outputs(script, compile, parameters):
    anygrad.manual_seed(0)
    return [leaf for item in script(compile, **parameters) for leaf in _flatten_output(item)]


def _flatten_output(item):
    """Yield `(metadata, values)` for each leaf. The metadata must match exactly."""
    if isinstance(item, anygrad.Tensor):
        metadata = (item.shape, item.dtype, item.requires_grad, item.is_leaf)
        yield metadata, np.array(item.detach().double().numpy())
    elif isinstance(item, dict):
        yield (type(item), list(item)), 0
        yield from _flatten_output(list(item.values()))
    elif isinstance(item, list | tuple):
        yield (type(item).__name__, len(item)), 0
        for element in item:
            yield from _flatten_output(element)
    elif isinstance(item, float | np.ndarray):
        yield type(item), np.array(item)
    else:
        yield (type(item), item), 0


def _compare_with_eager(script, compile, parameters):
    expected = _collect_outputs(script, lambda function: function, parameters)
    actual = _collect_outputs(script, compile, parameters)
    assert expected
    for index, (actual_leaf, expected_leaf) in enumerate(zip(actual, expected, strict=True)):
        assert actual_leaf[0] == expected_leaf[0], f"value {index}"
        np.testing.assert_allclose(
            actual_leaf[1], expected_leaf[1], 1e-4, 1e-5, err_msg=f"value {index}"
        )
