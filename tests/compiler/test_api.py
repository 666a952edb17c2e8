"""The decorator: its calls, switches, cache, threads, memory and `explain`."""

import cProfile
import gc
import inspect
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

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
from anygrad.compiler import CompileError, CompileWarning
from anygrad.compiler.cache import MAX_CACHE_ENTRIES


def double_and_print(x):
    """Doubles."""
    print("ran")
    return x * 2


def test_function_body_runs_until_two_traces_match(capsys):
    step = anygrad.compile(double_and_print)
    for call_index in range(5):
        assert step(anygrad.tensor(call_index)).item() == 2 * call_index
        assert capsys.readouterr().out == ("ran\n" if call_index < 2 else "")


@pytest.mark.parametrize("by_environment", [False, True])
def test_compilation_can_be_disabled(capsys, monkeypatch, by_environment):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0" if by_environment else "1")
    step = anygrad.compile(double_and_print, fullgraph=True, disable=not by_environment)
    list(call_with_random_inputs(step, 3, call_count=5))
    assert capsys.readouterr().out == "ran\n" * 5
    assert ("ANYGRAD_COMPILE is 0" if by_environment else "disable") in get_explanation(step)


def test_compiled_function_keeps_its_name_docstring_and_signature():
    step = anygrad.compile(mode="max-autotune", dynamic=False)(double_and_print)
    assert (step.__name__, step.__doc__) == ("double_and_print", "Doubles.")
    assert inspect.signature(step) == inspect.signature(double_and_print)
    with pytest.raises(TypeError, match="function or a module, got int"):
        anygrad.compile(3)


def test_explain_prints_and_returns_the_graph_kernels_guards_and_causes(capsys):
    scale = 2
    step = anygrad.compile(lambda x: x.exp() * scale)
    list(call_with_random_inputs(step, 3, call_count=3))
    list(call_with_random_inputs(step, 4, call_count=2))
    scale = 3
    list(call_with_random_inputs(step, 4, call_count=1))
    text = step.explain()
    assert capsys.readouterr().out == text + "\n"
    assert text.splitlines()[:6] == [
        "1 calls replayed, 5 recorded",
        "recording 1: the first call",
        "recording 2: two recordings must agree",
        "recording 3: the shape, dtype, layout or device of argument 0 changed",
        "recording 4: two recordings must agree",
        "recording 5: scale changed",
    ]
    for substring in ("Version 2", "Graph:", "v1: float32[4] = exp(v0)", "Kernels:", "\n  scale"):
        assert substring in text


def test_only_unsupported_calls_run_eagerly():
    step = anygrad.compile(lambda x, should_log: x.sum().item() if should_log else x.sum())
    with pytest.warns(CompileWarning) as caught:
        results = [
            float(step(anygrad.full((2,), call_index), call_index % 2)) for call_index in range(40)
        ]
    assert results == list(range(0, 80, 2))
    assert [warning.filename for warning in caught] == [__file__]
    assert get_call_counts(step) == (18, 4)
    assert "Runs eagerly" in get_explanation(step)


def test_fullgraph_raises_at_the_unsupported_line():
    state = anygrad.zeros(())
    step = anygrad.compile(lambda: (state.item(), state.add_(1)), fullgraph=True)
    with pytest.raises(CompileError, match=f"{__file__}:"):
        step()
    assert state.item() == 0


def test_error_during_tracing_restores_the_profiler_and_cache():
    step, profile = anygrad.compile(lambda x: x @ x, fullgraph=True), sys.getprofile()
    for _ in range(25):
        with pytest.raises(Exception, match="matmul"):
            step(anygrad.ones(2, 3))
    assert sys.getprofile() is profile
    assert [step(anygrad.ones(2)).item() for _ in range(3)] == [2, 2, 2]
    assert get_call_counts(step) == (1, 2)


def test_tracing_works_under_a_profiler():
    step = anygrad.compile(lambda x: x + 1, fullgraph=True)
    with cProfile.Profile():
        list(call_with_random_inputs(step, 3, call_count=4))
    assert get_call_counts(step) == (2, 2)


def test_cache_size_is_bounded():
    step = anygrad.compile(lambda x: x + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(40):
            assert [step(anygrad.ones(size)).sum().item() for _ in range(3)] == [2 * size] * 3
    assert ["recompile limit" in str(warning.message) for warning in caught] == [True]
    assert get_explanation(step).count("\nVersion") == MAX_CACHE_ENTRIES


def test_nested_compiled_function_is_inlined():
    scale = 2
    inner = anygrad.compile(lambda x: x * scale)
    outer = anygrad.compile(lambda x: inner(inner(x)) + 1, fullgraph=True)
    for scale in (2, 3):
        for call_index in range(4):
            assert inner(anygrad.tensor(call_index)).item() == call_index * scale
            assert outer(anygrad.tensor(call_index)).item() == call_index * scale**2 + 1
    assert get_call_counts(inner) == get_call_counts(outer) == (4, 4)


def test_recursive_function_compiles():
    @anygrad.compile(fullgraph=True)
    def compute_power(x, n):
        return x if n == 1 else x * compute_power(x, n - 1)

    assert [compute_power(anygrad.tensor(base), 3).item() for base in range(4)] == [0, 1, 8, 27]
    assert get_call_counts(compute_power) == (2, 2)


def test_concurrent_calls_return_correct_results():
    step = anygrad.compile(lambda x: (x @ x).sum(), fullgraph=True)

    def run_worker(value):
        with anygrad.set_grad_enabled(value % 2):
            return {step(anygrad.full((64, 64), float(value))).item() for _ in range(30)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_worker, range(4))) == [{64**3 * value**2} for value in range(4)]
    assert get_call_counts(step)[0]


def test_current_backend_is_guarded():
    step = anygrad.compile(lambda: anygrad.ones(2) + 1, fullgraph=True)
    for name in anygrad.available_backends():
        with anygrad.use_backend(name):
            assert {result.backend.name for result in call_with_random_inputs(step)} == {name}


@pytest.fixture
def disable_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_no_batch_or_result_outlives_its_call(disable_gc):
    model = make_small_model()
    step = anygrad.compile(make_training_step(model, anygrad.optim.Adam(model.parameters())))
    for _ in range(6):
        x, y = map(anygrad.randn, BATCH_SHAPES)
        references = [weakref.ref(tensor._storage) for tensor in (x, step(x, y))]
        del x
        assert [reference() for reference in references] == [None, None]


def test_deleting_a_step_frees_its_model_without_gc(disable_gc):
    model = make_small_model()
    step = anygrad.compile(make_training_step(model, anygrad.optim.Adam(model.parameters())))
    list(call_with_random_inputs(step, *BATCH_SHAPES))
    weight = weakref.ref(model[0].weight)
    del model, step
    assert weight() is None


def test_compiled_calls_leak_no_objects(disable_gc):
    model = make_small_model()
    step = anygrad.compile(make_training_step(model, anygrad.optim.Adam(model.parameters())))
    x, y = map(anygrad.randn, BATCH_SHAPES)

    def count_objects_after_calls(count):
        for _ in range(count):
            assert step(x, y).item() >= 0
            assert model[0].bias.grad is not None
        return len(gc.get_objects())

    assert count_objects_after_calls(10) + 20 > count_objects_after_calls(60)
