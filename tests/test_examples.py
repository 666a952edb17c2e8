import itertools
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import anygrad

pytest.importorskip("matplotlib")


def load_example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / name)))


@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize(
    ("decay", "ranges"),
    [
        (0, [(0, 1e-6), (110, 307), (16.5, 21.3)]),
        (3, [(0.00017, 0.0017), (0.007, 0.020), (0.025, 0.076)]),
    ],
)
def test_manual_weight_decay_results_are_within_range_of_100_seeds(decay, ranges):
    script = load_example("weight_decay.py")
    train, test = script.make_data(20), script.make_data(100)
    history, w = script.train_manually(train, test, decay, epochs=100)
    results = [history["loss"][-1], history["val_loss"][-1], w.norm().item()]
    for result, (low, high) in zip(results, ranges, strict=True):
        assert low <= result <= high


def test_weight_decay_example_reduces_norms_and_saves_plot(backend, tmp_path, capsys):
    anygrad.set_backend("numpy")
    arguments = ["--backend", backend, "--epochs", "2", "--output", str(tmp_path / "plots")]
    load_example("weight_decay.py").main(arguments)
    assert anygrad.get_backend() == backend
    norms = re.findall(r"(?m)^ +[03] +\S+ +\S+ +(\S+)$", capsys.readouterr().out)
    manual_norm, manual_decayed_norm, fit_norm, fit_decayed_norm = map(float, norms)
    assert manual_decayed_norm < manual_norm and fit_decayed_norm < fit_norm
    assert (tmp_path / "plots" / "weight_decay.png").stat().st_size


@pytest.mark.parametrize(("experiment", "optimizer"), [("B", "sgd"), ("C", "adam")])
def test_imdb_example_reports_losses_and_saves_plot(
    backend, tmp_path, capsys, experiment, optimizer
):
    for split, label, index in itertools.product(["train", "test"], ["pos", "neg"], range(10)):
        directory = tmp_path / "aclImdb" / split / label
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{index}_5.txt").write_text(
            "a fine film" if label == "pos" else "a dull film"
        )
    archive = shutil.make_archive(tmp_path / "reviews", "gztar", tmp_path, "aclImdb")
    options = {"backend": backend, "data": archive, "output": tmp_path, "epochs": 2}
    options |= {"experiment": experiment, "optimizer": optimizer}
    anygrad.set_backend("numpy")
    load_example("imdb.py").main([f"--{name}={value}" for name, value in options.items()])
    assert anygrad.get_backend() == backend
    report_pattern = r"min (\S+), last (\S+); test accuracy \S+%; \S+ s"
    runs = re.findall(report_pattern, capsys.readouterr().out)
    assert len(runs) == 2 and all(
        0 < float(min_loss) <= float(last_loss) < 1 for min_loss, last_loss in runs
    )
    assert [file.name for file in tmp_path.glob("*.png")] == [
        f"imdb_{experiment.lower()}_{optimizer}.png"
    ]
