"""Other threads' random draws, and `KeyboardInterrupt`, during a compiled call."""

import gc
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from compiler.compile_helpers import (
    assert_matches_eager,
    call_with_random_inputs,
    get_call_counts,
    get_explanation,
)

import anygrad
from anygrad.core.context import context, disable_tracing
from anygrad.nn import functional as F
from anygrad.ops.random import current_generator


def draw_uniform():
    return anygrad.rand(4, dtype=anygrad.float64)


def test_draw_by_another_thread_during_a_trace_is_not_repeated():
    other_draws = []

    def draw_in_another_thread():
        with disable_tracing(), ThreadPoolExecutor(1) as pool:
            other_draws.extend(pool.submit(lambda: draw_uniform().tolist()).result())

    step = anygrad.compile(lambda: (draw_uniform(), draw_in_another_thread(), draw_uniform())[::2])
    own_draws = anygrad.cat(step()).tolist() + draw_uniform().tolist()
    assert len({*own_draws, *other_draws}) == 16


@pytest.mark.backends("numpy")
def test_draws_by_another_thread_during_compiled_calls_are_not_repeated():
    x = anygrad.ones(64, 64)
    step = anygrad.compile(lambda: (draw_uniform(), F.dropout(x @ x)), fullgraph=True)
    is_done, values = threading.Event(), []

    def draw_until_done():
        while not is_done.is_set():
            values.extend(draw_uniform().tolist())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(draw_until_done)
        try:
            for _ in range(200):
                values.extend(step()[0].tolist())
        finally:
            is_done.set()
            sys.setswitchinterval(interval)
        future.result()
    assert get_call_counts(step) == (198, 2)
    assert len(set(values)) == len(values) > 800


@pytest.mark.backends("numpy")
@assert_matches_eager
def test_failed_bounds_check_consumes_the_same_random_numbers_as_eager(compile):
    step = compile(lambda index: draw_uniform()[index])
    yield [step(anygrad.tensor([0])) for _ in range(4)]
    with pytest.raises(IndexError):
        step(anygrad.tensor([9]))
    yield step(anygrad.tensor([0]))


@assert_matches_eager
def test_compiled_call_draws_from_the_current_default_generator(compile):
    step = compile(draw_uniform)
    yield from call_with_random_inputs(step)
    token = current_generator.set(anygrad.Generator().manual_seed(1))
    try:
        yield from call_with_random_inputs(step)
    finally:
        current_generator.reset(token)


def test_interrupt_in_a_finalizer_during_a_trace_is_raised():
    class Interrupter:
        def __del__(self):
            raise KeyboardInterrupt

    step = anygrad.compile(lambda x, cls: bool(cls()) * x, fullgraph=True)
    for _ in range(30):
        with pytest.raises(KeyboardInterrupt):
            step(anygrad.ones(2), Interrupter)
    assert [step(anygrad.ones(()), object).item() for _ in range(3)] == [1, 1, 1]
    assert get_call_counts(step)[0] == 1


@pytest.mark.backends("numpy")
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.parametrize(
    ("is_warm", "max_delay", "trial_count"), [(True, 1e-4, 500), (False, 5e-3, 60)]
)
def test_signal_at_any_time_is_raised_and_compilation_continues(is_warm, max_delay, trial_count):
    def compute_noisy_exp(x):
        with anygrad.no_grad():
            return x.exp() + anygrad.rand(2)

    handled = []

    def raise_interrupt(*args):
        handled.append(True)
        raise KeyboardInterrupt

    def call_until_interrupted(step):
        signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, max_delay))
        while not handled:
            step(x)

    generator, x = random.Random(0), anygrad.ones(2)
    step = anygrad.compile(compute_noisy_exp, fullgraph=True)
    list(call_with_random_inputs(step, 2))
    hooks = (sys.getprofile(), sys.unraisablehook, [*gc.callbacks])
    previous_handler = signal.signal(signal.SIGALRM, raise_interrupt)
    try:
        for _ in range(trial_count):
            step = step if is_warm else anygrad.compile(compute_noisy_exp, fullgraph=True)
            handled.clear()
            with pytest.raises(KeyboardInterrupt):
                call_until_interrupted(step)
            assert context.tracer is None
            assert anygrad.is_grad_enabled()
            hit_count = get_call_counts(step)[0]
            list(call_with_random_inputs(step, 2, call_count=3))
            assert get_call_counts(step)[0] > hit_count, get_explanation(step)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert (sys.getprofile(), sys.unraisablehook, gc.callbacks) == hooks
