import csv
import gc
import io
import json
import math
import random
import signal
import weakref
from dataclasses import asdict

import numpy as np
import pytest
from support import to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad import nn, optim
from anygrad.training import NonFiniteLossError
from anygrad.tuning import TrialWarning, diagnose, sweep
from anygrad.tuning.study import Study
from anygrad.tuning.trials import Trial, run_trials
from anygrad.utils.data import DataLoader, TensorDataset

numpy_only = pytest.mark.backends("numpy")

_rng = np.random.default_rng(0)
X = _rng.standard_normal((40, 3))
Y = X @ [[1.0], [0.3], [0.0]] + 0.5 * _rng.standard_normal((40, 1))
DECAYS = {"decay": [0.0, 0.1, 3.0]}
ONE_BATCH = {"batch_size": 40, "seed": 0}


def build_linear_model(decay=0.0, l1=0.0, lr=0.2):
    model = nn.Linear(3, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model, optim.SGD(model.parameters(), lr=lr, weight_decay=decay, l1=l1)


def run_gradient_descent(rows, decay, epochs):
    x, y, w = X[rows], Y[rows], np.zeros((3, 1))
    for _ in range(epochs):
        w -= 0.2 * (2 * x.T @ (x @ w - y) / len(x) + decay * w)
    return w


def compute_squared_errors(rows, w):
    return ((X[rows] @ w - Y[rows]) ** 2).ravel()


@pytest.mark.parametrize("compile_flag", ["0", "1"])
def test_cross_validation_and_refit_match_numpy_reference(compile_flag, monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", compile_flag)
    halves = np.arange(20), np.arange(20, 40)
    folds = [halves, halves[::-1]]
    result = sweep(
        build_linear_model, F.mse_loss, (X, Y), DECAYS, folds=folds, epochs=5, **ONE_BATCH
    )
    for row in result.table:
        trained = [
            (
                run_gradient_descent(train_indices, row["decay"], 5),
                train_indices,
                validation_indices,
            )
            for train_indices, validation_indices in folds
        ]
        validation_losses = [
            compute_squared_errors(validation_indices, w).mean()
            for w, _, validation_indices in trained
        ]
        training = np.mean(
            [compute_squared_errors(train_indices, w) for w, train_indices, _ in trained]
        )
        expected = (
            training,
            np.mean(validation_losses),
            np.std(validation_losses, ddof=1) / math.sqrt(2),
        )
        assert (row["loss"], row["val_loss"], row["standard_error"]) == pytest.approx(
            expected, 1e-4
        )
    assert result.index == np.argmin([row["val_loss"] for row in result.table])
    expected = run_gradient_descent(np.arange(40), result.options["decay"], 5)
    np.testing.assert_allclose(to_numpy(result.model.weight), expected.T, atol=1e-6)
    assert "2 folds" in repr(result) and "chosen" in repr(result) and "40 rows" in repr(result)


def test_holdout_standard_error_matches_per_row_estimate():
    training, validation = np.arange(30), np.arange(30, 40)
    options = {
        "validation_data": (X[validation], Y[validation]),
        "epochs": 2,
        "refit": False,
        **ONE_BATCH,
    }
    (row,) = sweep(build_linear_model, F.mse_loss, (X[training], Y[training]), {}, **options).table
    errors = compute_squared_errors(validation, run_gradient_descent(training, 0, 2))
    assert row["standard_error"] == pytest.approx(errors.std(ddof=1) / math.sqrt(10), 1e-4)


def test_sample_and_class_weights_apply_to_scores_and_standard_error():
    labels, weights = (Y > 0) * 1.0, np.tile([0.0, 1.0, 2.0, 3.0], 10)
    training, validation = np.arange(28), np.arange(28, 40)
    (row,) = sweep(
        lambda: build_linear_model(lr=0.0),
        F.mse_loss,
        (X, labels),
        {},
        folds=[(training, validation)],
        sample_weight=weights,
        class_weight={0: 1, 1: 4},
        refit=False,
        **ONE_BATCH,
    ).table
    losses, loss_weights = labels.ravel(), weights * (1 + 3 * labels.ravel())
    mean = np.average(losses[validation], weights=loss_weights[validation])
    deviation_norm = (
        np.linalg.norm(loss_weights[validation] * (losses[validation] - mean))
        / loss_weights[validation].sum()
    )
    assert row["loss"] == pytest.approx(
        np.average(losses[training], weights=loss_weights[training])
    )
    assert (row["val_loss"], row["standard_error"]) == pytest.approx(
        (mean, deviation_norm * (9 / 8) ** 0.5)
    )


@numpy_only
def test_one_se_rule_selects_by_nonzero_count_norm_or_custom_complexity():
    def select_config(grid, **options):
        options |= {"epochs": 8, "refit": False, "validation_split": 0.5, **ONE_BATCH}
        result = sweep(build_linear_model, F.mse_loss, (X, Y), grid, **options)
        best = min(result.table, key=lambda row: row["val_loss"])
        limit = best["val_loss"] + best["standard_error"]
        candidates = [row for row in result.table if row["val_loss"] <= limit]
        assert 1 < len(candidates) < len(result.table)
        return result.options, candidates

    grid = {"decay": [0.02, 0.1, 3.0, 0.0]}
    options, candidates = select_config(grid, rule="one_se")
    assert options["decay"] == max(row["decay"] for row in candidates)
    options, candidates = select_config(
        grid, rule="one_se", complexity=lambda options: options["decay"]
    )
    assert options["decay"] == min(row["decay"] for row in candidates)
    options, candidates = select_config({"l1": [0.0, 0.1, 0.2, 9.0]}, rule="one_se")
    assert options["l1"] == max(row["l1"] for row in candidates)


@numpy_only
def test_accuracy_is_maximized_and_custom_metric_requires_mode():
    arguments = (
        build_linear_model,
        F.binary_cross_entropy_with_logits,
        (X, (Y > 0) * 1.0),
        {"l1": [9, 0, 8]},
    )
    result = sweep(*arguments, metrics="accuracy", score="accuracy", **ONE_BATCH)
    assert (result.options, result.score) == ({"l1": 0}, "val_accuracy")
    assert diagnose(result.history()).metric == "accuracy"
    custom_metric_options = {
        "metrics": {"margin": lambda output, y: output * (2 * y - 1)},
        **ONE_BATCH,
    }
    with pytest.raises(ValueError, match="mode='max'"):
        sweep(*arguments, score="margin", **custom_metric_options)
    assert sweep(*arguments, score="margin", mode="max", **custom_metric_options).options == {
        "l1": 0
    }
    assert sweep(*arguments, monitor="val_margin", mode="min", **custom_metric_options).options == {
        "l1": 9
    }


@numpy_only
def test_seeds_and_batches_are_independent_of_model_size(monkeypatch):
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    random_values, batches = {}, {}

    def build_model(width):
        random_values[width] = anygrad.rand(1).item(), np.random.rand(), random.random()
        model = nn.Sequential(nn.Linear(3, width), nn.Dropout(), nn.Linear(width, 1))
        recorded_batches = batches[width] = []
        model.register_forward_pre_hook(
            lambda _, inputs: recorded_batches.append(inputs[0][:, 0].tolist())
        )
        return model, optim.SGD(model.parameters(), lr=0.01)

    sweep(build_model, F.mse_loss, (X, Y), {"width": [2, 50]}, epochs=3, refit=False)
    assert random_values[2] == random_values[50] and batches[2] == batches[50]
    first_epoch, second_epoch = batches[2][0], batches[2][2]
    assert first_epoch != second_epoch and sorted(first_epoch) == sorted(second_epoch)


@numpy_only
def test_sweep_preserves_rng_state_except_for_seed_generation():
    def get_rng_states():
        return (
            anygrad.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )

    def run_sweep(**options):
        return sweep(
            build_linear_model, F.mse_loss, (X, Y), {}, batch_size=8, refit=False, **options
        )

    before, first = get_rng_states(), run_sweep()
    after = get_rng_states()
    assert after[0] != before[0] and after[1:] == before[1:]
    assert run_sweep(seed=first.seed).table == first.table and get_rng_states() == after
    assert run_sweep().table != first.table
    anygrad.manual_seed(0)
    assert run_sweep().table == first.table


@numpy_only
def test_grid_accepts_fit_options_and_refit_resizes_schedule():
    received_arguments = []

    def build_model(epochs, steps_per_epoch):
        received_arguments.append((epochs, steps_per_epoch))
        model, optimizer = build_linear_model()
        cycle = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs * steps_per_epoch)
        return model, optimizer, cycle

    result = sweep(build_model, F.mse_loss, (X, Y), {"epochs": [1, 3], "batch_size": [4]}, seed=0)
    assert received_arguments[-3:] == [(1, 8), (3, 8), (3, 10)]
    assert result.history(0).epochs == 1 and result.refit_history.epochs == 3


@numpy_only
@pytest.mark.parametrize(
    "stopping", [{"patience": 1}, {"callbacks": lambda history: len(history["val_loss"]) == 3}]
)
def test_refit_epoch_count_equals_best_epoch(stopping):
    validation_data = X, X @ run_gradient_descent(np.arange(40), 0, 3)
    options = {"validation_data": validation_data, "epochs": 20, **stopping, **ONE_BATCH}
    result = sweep(build_linear_model, F.mse_loss, (X, Y), {}, **options)
    assert result.table[0]["best_epoch"] == result.refit_history.epochs == 3
    assert result.table[0]["val_loss"] < 1e-10 and "val_loss" not in result.refit_history
    expected = run_gradient_descent(np.arange(40), 0, 3)
    np.testing.assert_allclose(to_numpy(result.model.weight), expected.T, atol=1e-6)


def test_diverging_config_is_excluded_with_warning():
    options = {"epochs": 4, "validation_split": 0.1, **ONE_BATCH}
    with pytest.warns(TrialWarning, match=r"lr=1e\+12 \(diverged\)") as caught:
        result = sweep(build_linear_model, F.mse_loss, (X, Y), {"lr": [1e12, 0.2]}, **options)
    assert caught[0].filename == __file__
    assert result.options == {"lr": 0.2} and "diverged" in repr(result)
    with pytest.raises(ValueError, match="diverged"):
        result.refit(0)
    with pytest.raises(NonFiniteLossError, match="every configuration"):
        sweep(build_linear_model, F.mse_loss, (X, Y), {"lr": [1e12]}, **options)


@numpy_only
def test_trial_error_propagates_only_before_first_success():
    with pytest.raises(ValueError, match="in the trial of decay=-1"):
        sweep(build_linear_model, F.mse_loss, (X, Y), {"decay": [-1, 0]})
    with pytest.warns(TrialWarning, match=r"decay=-1 \(ValueError"):
        assert sweep(build_linear_model, F.mse_loss, (X, Y), {"decay": [0, -1]}).options == {
            "decay": 0
        }


@numpy_only
@pytest.mark.parametrize(
    ("interrupt_epoch", "finished_counts"), [(6, [2, 0, 0]), (7, [2, 1, 0]), (13, [2] * 3)]
)
def test_sigint_returns_finished_trials(interrupt_epoch, finished_counts):
    epochs = iter(range(1, 99))

    def send_sigint(history):
        if next(epochs) == interrupt_epoch:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.warns(TrialWarning, match="interrupted"):
            result = sweep(
                build_linear_model,
                F.mse_loss,
                (X, Y),
                DECAYS,
                folds=2,
                epochs=2,
                callbacks=send_sigint,
            )
    finally:
        signal.signal(signal.SIGINT, handler)
    assert result.interrupted and list(map(len, result.trials)) == finished_counts
    assert [row["failure"] is None for row in result.table] == [n == 2 for n in finished_counts]
    with pytest.raises(RuntimeError, match="refit"):
        result.model  # noqa: B018
    assert result.refit() is result.model


def test_each_model_is_freed_before_next_trial():
    live_storages, counts = weakref.WeakSet(), []

    def build_model(lr):
        counts.append(len(live_storages))
        model, optimizer = build_linear_model(lr=lr)
        live_storages.add(model.weight._storage)
        return model, optimizer

    gc.disable()
    try:
        with pytest.warns(TrialWarning):
            grid = {"lr": [0.1, 1e12, 0.2]}
            result = sweep(build_model, F.mse_loss, (X, Y), grid, epochs=5, patience=5, **ONE_BATCH)
    finally:
        gc.enable()
    assert set(counts) == {0} and list(live_storages) == [result.model.weight._storage]


@numpy_only
def test_shared_weights_are_rejected_before_training_unless_frozen():
    shared, optimizer = build_linear_model()

    def build_with_backbone(backbone):
        model = nn.Sequential(backbone, nn.Linear(1, 1))
        return model, optim.SGD(model.parameters(), lr=0.1)

    for build_model in (lambda: (shared, optimizer), lambda: build_with_backbone(shared)):
        with pytest.raises(ValueError, match="same model"):
            sweep(build_model, F.mse_loss, (X, Y), {})
    assert not to_numpy(shared.weight).any()
    shared.requires_grad_(False)
    assert sweep(lambda: build_with_backbone(shared), F.mse_loss, (X, Y), {}).model[0] is shared
    stateful_backbone = nn.Sequential(shared, nn.BatchNorm1d(1, affine=False))
    with pytest.raises(ValueError, match="same model"):
        sweep(lambda: build_with_backbone(stateful_backbone), F.mse_loss, (X, Y), {}, folds=2)


@numpy_only
def test_trial_results_are_json_serializable_and_independent():
    def build_model(decay):
        model = nn.Sequential(nn.Dropout(), nn.Linear(3, 1))
        return model, optim.SGD(model.parameters(), lr=0.1, weight_decay=decay)

    def run_decay_trials(decays):
        study = Study(build_model, F.mse_loss, (X, Y), ["decay"], seed=3, batch_size=16)
        trials = [Trial({"decay": decay}, study.splits[0]) for decay in decays]
        return [asdict(result) for result in run_trials(study, trials)]

    joint_results = run_decay_trials([0.1, 0.2])
    assert json.loads(json.dumps(joint_results)) == run_decay_trials([0.1]) + run_decay_trials(
        [0.2]
    )


def test_sparse_and_dataset_inputs_match_dense_arrays():
    sparse = pytest.importorskip("scipy.sparse")
    dataset = TensorDataset(anygrad.Tensor(X), anygrad.Tensor(Y))
    dense, *others = (
        sweep(
            build_linear_model, F.mse_loss, data, {}, validation_split=0.1, refit=False, seed=0
        ).table[0]
        for data in ((X, Y), (sparse.csr_array(X), Y), dataset, list(dataset))
    )
    for row in others:
        assert row["failure"] is None
        assert row | {"failure": 0} == pytest.approx(dense | {"failure": 0}, 1e-5)


@numpy_only
def test_special_characters_are_escaped_in_csv_and_plots(tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("matplotlib")
    names = [r"$\broken{$", "_hidden", "=1+1"]
    dataframe = pandas.DataFrame(X, columns=names).assign(y=Y.ravel())
    grid = {"l1": [0.0, 0.01, 9.0], "=kind$^$": ["@a", "$^$"]}
    result = sweep(
        lambda l1, **_: build_linear_model(l1=l1),
        F.mse_loss,
        dataframe,
        grid,
        target="y",
        **ONE_BATCH,
    )
    assert result.model.feature_names_in_ == names
    assert result.to_pandas()["=kind$^$"].tolist() == ["@a", "$^$"] * 3
    result.to_csv(tmp_path / "sweep.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "sweep.csv").read_text())))
    assert rows[0]["'=kind$^$"] == "'@a" and float(rows[0]["loss"]) == result.table[0]["loss"]

    curve = result.plot(path=tmp_path / "curve.png")
    assert curve.lines[1].get_xydata().tolist() == [
        [row["l1"], row["val_loss"]] for row in result.table[::2]
    ]
    assert curve.get_xscale() == "symlog" and len(curve.collections) == 2
    by_kind = result.plot(over="=kind$^$", path=tmp_path / "kinds.png")
    assert [label.get_text() for label in by_kind.get_xticklabels()] == ["@a", "$^$"]
    path = result.plot_path(path=tmp_path / "path.png")
    assert path.get_legend().get_texts()[0].get_text() == names[0]
    assert {text.get_text() for text in path.get_legend().get_texts()} == set(names)
    top_feature_weights = path.lines[0].get_ydata()
    assert top_feature_weights[0] > top_feature_weights[1] > top_feature_weights[2] == 0
    with pytest.raises(ValueError, match="feature_names has 2 items"):
        result.plot_path(names[:2])


@numpy_only
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"build": nn.Identity()}, "must be a function"),
        ({"build": lambda decay: nn.Identity()}, r"must return \(model, optimizer\)"),
        (
            {"build": lambda decay: (*build_linear_model(), {"metrics": "accuracy"})},
            "cannot set 'metrics'",
        ),
        (
            {"build": lambda decay: (*build_linear_model(), {"ema": 0.9}), "ema": 0.5},
            "ema is given twice",
        ),
        ({"build": lambda loss: build_linear_model(), "grid": {"loss": [1]}}, "rename the option"),
        ({"grid": {"decya": [1]}}, "decya"),
        ({"grid": {"epochs": [1]}, "epochs": 2}, "both in the grid"),
        ({"grid": {"class_weight": [None]}}, "cannot be compared"),
        ({"data": DataLoader([(1, 2)])}, "loader.dataset"),
        ({"epoch": 3}, "'epoch'"),
        ({"folds": 2, "validation_split": 0.5}, "one of folds"),
        ({"validation_split": 0.001}, "holds out 0 of 40"),
        ({"rule": "simplest"}, "'one_se'"),
        ({"complexity": len}, "requires rule"),
        ({"complexity": dict, "rule": "one_se"}, "can be ordered"),
        ({"score": "accuracy"}, "val_accuracy"),
        ({"seed": -1}, "non-negative"),
        ({"checkpoint": "run.safetensors"}, "remove checkpoint"),
        ({"scheduler": object()}, "have build return"),
    ],
)
def test_sweep_rejects_invalid_arguments(overrides, message):
    arguments = {"build": build_linear_model, "loss_fn": F.mse_loss, "data": (X, Y), "grid": DECAYS}
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**arguments | overrides)


@numpy_only
def test_nonzero_weight_decays_reuse_compiled_kernels(monkeypatch):
    from anygrad_numpy.codegen import jit

    loads, counts, load = [], [], jit.compile_module
    monkeypatch.setattr(
        jit, "compile_module", lambda *args, **options: loads.append(args) or load(*args, **options)
    )

    def build_model(decay):
        counts.append(len(loads))
        model = nn.Sequential(nn.Linear(3, 13), nn.Tanh(), nn.Linear(13, 1))
        return model, optim.Adam(model.parameters(), weight_decay=decay)

    sweep(build_model, F.mse_loss, (X, Y), {"decay": [0.1, 0.2, 0.3]}, epochs=6, refit=False)
    assert 0 < counts[-2] == len(loads)


def test_scoring_with_few_batches_is_not_compiled(monkeypatch):
    steps = []
    monkeypatch.setattr(
        "anygrad.training.epoch_runner.compile", lambda step: steps.append(step) or step
    )
    sweep(build_linear_model, F.mse_loss, (X, Y), {"decay": [0.1]}, refit=False, **ONE_BATCH)
    assert len(steps) == 2  # Only fit's training and validation steps.


def test_folds_reject_dataframe_labels_that_differ_from_row_indices():
    dataframe = pytest.importorskip("pandas").DataFrame(X).assign(y=Y)

    def run_sweep(dataframe):
        folds = [(dataframe.index[:30], dataframe.index[30:])]
        return sweep(
            build_linear_model, F.mse_loss, dataframe, {"decay": [0]}, folds=folds, target="y"
        )

    expected = compute_squared_errors(
        np.arange(30, 40), run_gradient_descent(np.arange(30), 0, 1)
    ).mean()
    assert run_sweep(dataframe).table[0]["val_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="get_indexer"):
        run_sweep(dataframe.iloc[::-1])
