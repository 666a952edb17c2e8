"""The benchmark's workloads, its loss comparison, and its handling of framework failures."""

import math
from dataclasses import replace

import numpy as np
import pytest

from bench import architecture_jobs, interfaces, run, scaling
from bench.anygrad_adapter import AnygradAdapter
from bench.measure import run_first_steps
from bench.memory import PeakMemoryTracker
from bench.random_models import sample_workloads
from bench.report import Result, describe_failure, do_results_match, render_report
from bench.workloads import TARGETS, WORKLOADS

numpy_only = pytest.mark.backends("numpy")

LOSSES = [2.0, 1.0, 0.5]
SMALL_WORKLOADS = {
    "ridge": WORKLOADS["ridge"],
    "mlp": replace(WORKLOADS["mlp"], widths=(20, 8, 10)),
    "epoch": replace(WORKLOADS["imdb-epoch"], widths=(200, 4, 1), batch_size=8, shuffled_rows=20),
}
# At AdamW's default decay, the effect on the first losses is below the tolerance.
STRONG_DECAY_FIELDS = {"batch_size": 2, "weight_decay": 1.0}
ARCHITECTURES = {
    "cnn": replace(WORKLOADS["cnn"], widths=(1, 2, 3, 10), **STRONG_DECAY_FIELDS),
    "gpt": replace(
        WORKLOADS["gpt"], widths=(9, 8, 9), tokens=4, blocks=1, heads=2, **STRONG_DECAY_FIELDS
    ),
    "lstm": replace(WORKLOADS["lstm"], widths=(9, 4, 9), tokens=3, **STRONG_DECAY_FIELDS),
}


def run_workload(backend, mode, workload):
    losses, _ = run_first_steps(AnygradAdapter(backend).prepare_training(mode, workload))
    return Result(f"anygrad {mode}", "ridge", losses)


def parse_report_table(report):
    """Return `{(workload, framework): {column: cell}}` for the table in `report`."""
    header, _, *rows = [line[2:-2].split(" | ") for line in report.splitlines() if line[:2] == "| "]
    return {(a, b): dict(zip(header[2:], cells, strict=True)) for a, b, *cells in rows}


@numpy_only
@pytest.mark.parametrize(
    ("name", "parameter_count"),
    {
        "ridge": 201,
        "tabular": 6_337,
        "mlp": 101_770,
        "imdb-4": 40_009,
        "imdb-4x128": 1_291_009,
        "imdb-256": 2_560_513,
        "wide": 2_109_450,
        "imdb-epoch": 2_560_513,
        "cnn": 20_490,
        "gpt": 818_241,
        "lstm": 41_665,
        "resnet18": 11_173_962,
        "resnet18-fp32": 11_173_962,
        "mobilenet": 274_250,
        "gpt-10m": 10_795_841,
        "lstm-lm": 19_780_400,
    }.items(),
)
def test_workload_has_expected_parameter_count_and_finite_loss(name, parameter_count):
    workload = replace(WORKLOADS[name], batch_size=1, shuffled_rows=None)
    assert sum(value.size for value in workload.make_parameters()) == parameter_count
    assert {value.dtype for value in workload.make_parameters()} == {np.dtype("float32")}
    training = AnygradAdapter("numpy").prepare_training("eager", workload)
    assert math.isfinite(training.step(*training.batches(0)[0]).item())


@numpy_only
def test_imdb_workload_generates_deterministic_sparse_binary_rows():
    workload = replace(WORKLOADS["imdb-4"], batch_size=16)
    x, y = workload.make_examples()
    assert (x.shape, y.shape) == ((64, 10_000), (64, 1))
    assert set(np.unique(x)) == set(np.unique(y)) == {0, 1}
    assert x.mean() == pytest.approx(0.013, rel=0.02)
    np.testing.assert_array_equal(np.concatenate([x for x, _ in workload.make_batches()]), x)
    np.testing.assert_equal(workload.make_parameters(), workload.make_parameters())


def test_get_row_order_matches_dataloader(backend):
    workload = SMALL_WORKLOADS["epoch"]
    x, _ = workload.make_examples()
    training = AnygradAdapter(backend).prepare_training("eager", workload)
    for seed in range(2):
        batches = [inputs.numpy() for inputs, _ in training.batches(seed)]
        assert [len(batch) for batch in batches] == [8, 8, 4]
        assert len(batches) == workload.steps_per_epoch
        np.testing.assert_array_equal(np.concatenate(batches), x[workload.get_row_order(seed)])


def test_ridge_losses_match_numpy_reference(backend):
    workload, expected = WORKLOADS["ridge"], []
    w, b = (value.astype(float) for value in workload.make_parameters())
    for x, y in workload.make_batches() * 4:
        error = (x @ w.T + b - y).item()
        expected.append(error**2)
        w, b = w - 0.001 * (2 * error * x + 0.01 * w), b - 0.001 * 2 * error
    assert (
        describe_failure(
            run_workload(backend, "eager", workload), Result("jax.jit", "ridge", expected)
        )
        is None
    )


@pytest.mark.parametrize("name", SMALL_WORKLOADS | ARCHITECTURES)
def test_loss_check_accepts_compiled_step_and_detects_missing_decay(backend, name):
    workload = (SMALL_WORKLOADS | ARCHITECTURES)[name]
    eager = run_workload(backend, "eager", workload)
    assert describe_failure(run_workload(backend, "compiled", workload), eager) is None
    undecayed = run_workload(backend, "eager", replace(workload, weight_decay=0))
    assert describe_failure(undecayed, eager).startswith("DISAGREE")


@numpy_only
def test_full_size_workloads_are_default_only_on_gpu():
    assert run.get_default_workloads("cupy") == [name for name in WORKLOADS if "-cpu" not in name]
    assert set(run.get_default_workloads("numpy")) == {*TARGETS, "imdb-epoch"}
    assert (
        sum(math.prod(spec.shape) for spec in WORKLOADS["gpt2"].get_parameter_specs())
        == 163_159_680
    )


@numpy_only
def test_speedup_is_relative_to_fastest_peer():
    seconds = {"anygrad compiled": 1e-6, "PyTorch eager": 8e-6, "jax.jit": 4e-6}
    results = [Result(name, "mlp", LOSSES, time, 0.5, 2**20) for name, time in seconds.items()]
    report = render_report(results, {"CPU": "test-cpu"}, {})
    assert do_results_match(results)
    assert "- CPU: test-cpu" in report
    assert {key: list(cells.values()) for key, cells in parse_report_table(report).items()} == {
        ("mlp", "anygrad compiled"): ["1.0", "4.00x", "8.00x", "0.50", "1.0", "agree"],
        ("mlp", "PyTorch eager"): ["8.0", "0.50x", "1.00x", "0.50", "1.0", "reference"],
        ("mlp", "jax.jit"): ["4.0", "1.00x", "2.00x", "0.50", "1.0", "agree"],
    }


@numpy_only
@pytest.mark.parametrize(
    ("overrides", "expected_status"),
    [
        ({"losses": [2.0, 1.0, 0.501]}, "DISAGREE: 0.501 at step 3, not 0.5"),
        ({"losses": [2.0, 1.0]}, "DISAGREE: 2 steps, not 3"),
        ({"losses": [2.0, math.nan, 0.5]}, "FAILED: a loss is not finite"),
        ({"error": "TypeError: a | b\n  here"}, r"FAILED: TypeError: a \| b here"),
    ],
)
def test_invalid_result_is_excluded_from_speedups(overrides, expected_status):
    results = [
        Result("anygrad compiled", "mlp", LOSSES, 2e-6),
        Result("PyTorch eager", "mlp", LOSSES, 8e-6),
        replace(Result("jax.jit", "mlp", LOSSES, 1e-6), **overrides),
    ]
    report = render_report(results, {}, {})
    rows = parse_report_table(report)
    assert not do_results_match(results)
    assert rows["mlp", "jax.jit"]["Over the fastest peer"] == ""
    assert rows["mlp", "jax.jit"]["Over PyTorch eager"] == ""
    assert rows["mlp", "jax.jit"]["Losses"] == expected_status
    assert rows["mlp", "anygrad compiled"]["Over the fastest peer"] == "4.00x"


@numpy_only
def test_infinite_losses_are_reported_as_failures():
    results = [Result(name, "mlp", [math.inf], 1e-6) for name in ("anygrad eager", "jax.jit")]
    report = render_report(results, {}, {})
    assert not do_results_match(results)
    assert {cells["Losses"] for cells in parse_report_table(report).values()} == {
        "FAILED: a loss is not finite"
    }


def test_main_writes_report_to_stdout_and_output_file(backend, tmp_path, capsys):
    if backend not in run.DEFAULT_SECONDS:
        pytest.skip("only real devices are benchmarked")
    output = tmp_path / "report.md"
    options = f"--backend {backend} --libraries anygrad --workloads ridge --seconds 0 --output"
    assert run.main([*options.split(), str(output)]) == 0
    report = output.read_text(encoding="utf-8")
    assert report == capsys.readouterr().out
    assert [cells["Losses"] for cells in parse_report_table(report).values()] == [
        "agree",
        "reference",
    ]


@numpy_only
@pytest.mark.parametrize(
    ("failure_statement", "expected_status"),
    [
        ("raise ValueError('injected failure')", "FAILED: ValueError: injected failure"),
        ("os._exit(7)", "FAILED: the process exited with status 7"),
    ],
)
def test_framework_failure_preserves_other_results(
    failure_statement, expected_status, tmp_path, monkeypatch, capsys
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, anygrad\n"
        "assert 'OPENBLAS_CORETYPE' not in os.environ\n"
        f"def compile(step, fullgraph): {failure_statement}\n"
        "anygrad.compile = compile\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    assert run.main(["--libraries", "anygrad", "--workloads", "ridge", "--seconds", "0"]) == 1
    rows = parse_report_table(capsys.readouterr().out)
    assert [cells["Losses"] for cells in rows.values()] == [expected_status, "reference"]


@numpy_only
def test_library_timeout_is_reported_for_every_job():
    results, _ = run.run_library("anygrad", "numpy", SMALL_WORKLOADS, seconds=60, timeout=0)
    assert [result.error for result in results] == ["exceeded --timeout 0"] * 6


@numpy_only
def test_compiled_and_eager_modes_use_separate_targets():
    seconds = {"anygrad compiled": 2, "anygrad eager": 5, "PyTorch eager": 8, "jax.jit": 3}
    results = [Result(name, "mlp", LOSSES, time) for name, time in seconds.items()]
    rows = list(parse_report_table(render_report(results, {}, TARGETS)).values())
    assert [cells["Target"] for cells in rows] == ["2x, MISSED", "1.3x, met", "", ""]
    assert rows[0]["Over anygrad eager"] == "2.50x"

    pytest.importorskip("matplotlib")
    from bench.chart import draw_chart

    (axes,) = draw_chart(results, TARGETS, "test-cpu").axes
    assert [bar.get_width() for bar in axes.patches] == [1.5]


@numpy_only
def test_peak_memory_includes_freed_arrays_and_resets_per_tracker():
    tracker = PeakMemoryTracker()
    if tracker.get_peak_growth() is None:
        pytest.skip("this system cannot reset the peak resident memory")
    np.ones(2**26, np.uint8)
    assert tracker.get_peak_growth() > 2**25
    assert PeakMemoryTracker().get_peak_growth() < 2**24


@numpy_only
def test_random_workloads_are_deterministic_with_odd_sizes_and_scaled_targets():
    workloads, targets = sample_workloads(TARGETS, 3, seed=7)
    assert len(set(workloads.values())) == 3 * len(TARGETS)
    assert workloads["gpt~7.0"] == sample_workloads(["gpt"], 1, 7)[0]["gpt~7.0"]
    assert workloads["gpt~7.0"] != sample_workloads(["gpt"], 1, 8)[0]["gpt~8.0"]
    assert targets["ridge~7.2"] == (3.75, 1.875)
    for workload in workloads.values():
        assert all(size % 2 for size in (*workload.widths, workload.batch_size))
        assert workload.widths[1] % (workload.heads or 1) == 0


@numpy_only
@pytest.mark.parametrize("family", ["llama", "unet"])
def test_random_architecture_has_the_same_first_loss_in_pytorch(family):
    pytest.importorskip("torch")
    actual, expected = (
        training.step(*training.batches(0)[0]).item()
        for framework in ("anygrad eager", "PyTorch eager")
        for training in [architecture_jobs.prepare_training(framework, f"{family}~0")]
    )
    assert actual == pytest.approx(expected, rel=1e-4)


@numpy_only
def test_scaling_flags_growth_above_work_ratio():
    assert WORKLOADS["cnn"].mac_count == 64 * (784 * 9 * 16 + 196 * 9 * 16 * 32 + 1568 * 10)
    scaled = scaling.scale_workload(WORKLOADS["gpt"], "sequence")
    assert scaled.mac_count == 12 * 640 * 128 * (4 * (12 * 128 + 2 * 640) + 65)
    assert len(scaling.scale_workload(WORKLOADS["tabular"], "depth").widths) == 22
    base = Result("anygrad compiled", "mlp", LOSSES, 1e-6, 1.0)
    cells = scaling.format_row(replace(base, step_seconds=12e-6, sixth_step_seconds=2.0), base, 10)
    assert (cells["µs a step"], cells["Compiling, s"]) == ("12.0 (12.00x, OVER)", "2.00 (2.00x)")


@numpy_only
def test_fit_loss_matches_manual_loops(capsys, monkeypatch):
    name = "fit: tabular, 1,024 rows"
    monkeypatch.setattr(interfaces, "CASES", {name: interfaces.CASES[name]})
    assert interfaces.main(["--libraries", "anygrad", "--seconds", "0"]) == 0
    rows = parse_report_table(capsys.readouterr().out)
    assert [cells["Results"] for cells in rows.values()] == ["agree", "agree", "reference"]
    assert "%" in rows[name, "anygrad fit"]["Overhead, at most 20%"]


@numpy_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seed 1", "requires --random"),
        ("--random 0", "at least 1"),
        ("--random 1 --workloads imdb-epoch", "with targets"),
        ("--chart speed.txt", "must end in"),
        ("--chart absent/speed.svg", "existing directory"),
    ],
)
def test_main_rejects_invalid_options(options, message, capsys):
    with pytest.raises(SystemExit):
        run.main(options.split())
    assert message in capsys.readouterr().err
