import os
import subprocess
import sys

import pytest

import anygrad
from anygrad import History

pytestmark = pytest.mark.backends("numpy")


@pytest.fixture
def history():
    return History({"loss": [1, 0.5], "accuracy": [0.5, 0.75], "val_loss": [2, 1.25]})


@pytest.fixture
def png_path(tmp_path):
    pytest.importorskip("matplotlib")
    return tmp_path / "curves.png"


def get_plotted_curves(ax):
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    return dict(zip(labels, (list(line.get_ydata()) for line in ax.lines), strict=True))


def test_append_accepts_numbers_and_tensors():
    history = History()
    history.append({"loss": anygrad.tensor(0.5)})
    history.append({"loss": 2})
    assert (history, history.epochs) == ({"loss": [0.5, 2.0]}, 2)


def test_failed_append_leaves_the_history_unchanged(history):
    with pytest.raises(ValueError, match="values must have the keys"):
        history.append({"loss": 1})
    with pytest.raises(TypeError):
        history.append({"loss": 1, "accuracy": 1, "val_loss": None})
    assert history["loss"] == [1, 0.5]
    with pytest.raises(ValueError, match="one value per epoch"):
        History({"loss": [1], "val_loss": []})


def test_key_error_lists_the_available_keys(history):
    with pytest.raises(KeyError, match=r"no 'val_acc'; its keys are .*'val_loss'"):
        history.plot("val_acc")


def test_repr_formats_a_truncated_table(history):
    assert repr(history).splitlines() == [
        "epoch    loss  accuracy  val_loss",
        "    1   1.000    0.5000     2.000",
        "    2  0.5000    0.7500     1.250",
    ]
    epochs = [line.split()[0] for line in repr(History({"loss": range(99)})).splitlines()]
    assert " ".join(epochs) == "epoch 1 2 3 4 5 ... 95 96 97 98 99"
    assert repr(History()) == "History()"


def test_plot_saves_both_losses_without_pyplot(history, png_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    ax = history.plot(log=True, path=png_path)
    assert get_plotted_curves(ax) == {"training loss": [1, 0.5], "validation loss": [2, 1.25]}
    assert list(ax.lines[0].get_xdata()) == [1, 2]
    assert (ax.get_yscale(), ax.get_ylabel()) == ("log", "loss")
    assert png_path.read_bytes().startswith(b"\x89PNG")


def test_plot_without_a_path_uses_pyplot(history, png_path):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    ax = history.plot("accuracy")
    assert pyplot.gca() is ax and get_plotted_curves(ax) == {"accuracy": [0.5, 0.75]}
    pyplot.close(ax.figure)


def test_compare_assigns_a_color_per_run_and_a_line_style_per_name(history, png_path):
    ax = History.compare(
        {"a": history, "b": History({"loss": [3], "val_loss": [4]})}, path=png_path
    )
    assert get_plotted_curves(ax)["b: validation loss"] == [4]
    colors = [line.get_color() for line in ax.lines]
    assert colors[0] == colors[1] != colors[2] == colors[3]
    assert [line.get_linestyle() for line in ax.lines] == ["--", "-", "--", "-"]
    assert ax.get_yscale() == "linear"


def test_labels_are_not_parsed_as_mathtext(png_path):
    text = r"_costs $\nonsense{$"
    ax = History.compare({text: History({text: [1, 2]})}, title=text, path=png_path)
    assert [*get_plotted_curves(ax), ax.get_title(), ax.get_ylabel()] == [text] * 3


def test_compare_rejects_empty_or_non_mapping_runs(history):
    for runs in ({}, {"a": History()}):
        with pytest.raises(ValueError, match="runs must be non-empty"):
            History.compare(runs)
    with pytest.raises(TypeError, match="label: history"):
        History.compare([history])


def test_import_error_names_matplotlib(history, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        history.plot()


def test_import_anygrad_does_not_import_optional_dependencies():
    code = "import sys, anygrad; print(*sys.modules)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert {"tqdm", "pooch", "matplotlib", "tarfile"}.isdisjoint(loaded.split())
