"""A GPU library runs Python code inside array calls. None of it is part of the traced function."""

import copy
import importlib
import logging
import os
import threading
import time
import types
import weakref

import pytest
from compiler.compile_helpers import (
    BATCH_SHAPES,
    call_with_random_inputs,
    get_call_counts,
    get_explanation,
    make_small_model,
    make_training_step,
)

import anygrad
from anygrad.backend import resolve_backend

LOCAL = threading.local()
LOCK = threading.Lock()
LAUNCH_TIMES = []


def record_launch():
    LAUNCH_TIMES.append(time.perf_counter())


def look_up_kernel(result, cache_directory):
    importlib.import_module("colorsys")
    LOCAL.stream = copy.copy(types.SimpleNamespace(name=os.environ.get("ANYGRAD_TEST_STREAM")))
    LOCK.acquire()
    (cache_directory / "kernel.cubin").write_bytes(os.urandom(4))
    LOCK.release()
    logging.getLogger("anygrad_tests.kernels").debug("launch")
    record_launch()


def register_finalizer(result, cache_directory):
    weakref.finalize(result, record_launch)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("side_effect", [look_up_kernel, register_finalizer])
def test_python_code_inside_an_array_call_is_not_guarded(side_effect, monkeypatch, tmp_path):
    namespace = resolve_backend(None).xp
    tanh = namespace.tanh

    def launch_tanh(x):
        result = tanh(x)
        side_effect(result, tmp_path)
        return result

    monkeypatch.setattr(namespace, "tanh", launch_tanh)
    model = make_small_model()
    step = make_training_step(model, anygrad.optim.SGD(model.parameters(), lr=0.1))
    compiled = anygrad.compile(step, fullgraph=True)
    LAUNCH_TIMES.clear()
    for index in range(6):
        monkeypatch.setenv("ANYGRAD_TEST_STREAM", str(index))
        model.unread_counter = index
        list(call_with_random_inputs(compiled, *BATCH_SHAPES, call_count=1))
    assert LAUNCH_TIMES
    assert get_call_counts(compiled) == (4, 2), get_explanation(compiled)
