"""Runs the overfitting guide, the sweep example and the sweep benchmark on synthetic reviews."""

import itertools
import re
import runpy
from pathlib import Path

import pytest

import anygrad

pytest.importorskip("matplotlib")

ROOT = Path(__file__).parents[2]


def load_main(path):
    return runpy.run_path(str(ROOT / path))["main"]


@pytest.fixture
def reviews(tmp_path):
    """An IMDB directory with enough distinct words to fill the 10,000-word vocabulary."""
    words = (f"w{number}" for number in itertools.count())
    for split, label, number in itertools.product(["train", "test"], ["pos", "neg"], range(10)):
        directory = tmp_path / "aclImdb" / split / label
        directory.mkdir(parents=True, exist_ok=True)
        text = ["fine" if label == "pos" else "dull", *itertools.islice(words, 500)]
        (directory / f"{number}_5.txt").write_text(" ".join(text))
    return tmp_path / "aclImdb"


@pytest.mark.backends("numpy")
def test_guide_generates_every_referenced_image(reviews, tmp_path, capsys, monkeypatch):
    def fit_one_epoch(*args, **options):
        return anygrad.fit(*args, **options | {"epochs": 1})

    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    monkeypatch.setattr("anygrad.tuning.study.fit", fit_one_epoch)
    load_main("docs/make_overfitting_images.py")(
        [str(reviews), "--output", str(tmp_path / "images")]
    )
    referenced_images = set(
        re.findall(r"\(images/(\S+)\)", (ROOT / "docs/overfitting.md").read_text())
    )
    assert referenced_images == {path.name for path in (tmp_path / "images").iterdir()}
    assert all((ROOT / "docs/images" / name).exists() for name in referenced_images)
    assert "Refitted decay=3 on 20 rows" in capsys.readouterr().out


@pytest.mark.backends("numpy", "cupy")
def test_sweep_example_selects_refits_and_evaluates(backend, reviews, tmp_path, capsys):
    options = f"--backend {backend} --decays 0 0.01 --widths 2 --folds 2 --epochs 1".split()
    anygrad.set_backend("numpy")
    load_main("examples/sweep.py")([*options, f"--data={reviews}", f"--output={tmp_path}"])
    assert anygrad.get_backend() == backend
    assert re.search(r"(?s)on 20 rows.*Diagnosis.*Test accuracy \d", capsys.readouterr().out)
    assert len((tmp_path / "sweep.csv").read_text().splitlines()) == 3
    assert (tmp_path / "sweep.png").stat().st_size


@pytest.mark.backends("numpy")
def test_sweep_benchmark_reports_matching_sparse_and_dense_results(capsys):
    pytest.importorskip("scipy")
    sizes = ["--strengths=2", "--epochs=1", "--rows=40", "--words=100", "--width=2"]
    assert (
        load_main("bench/sweep.py")([*sizes, "--contenders", "anygrad sparse", "anygrad dense"])
        == 0
    )
    assert capsys.readouterr().out.count("| agree |") == 2
