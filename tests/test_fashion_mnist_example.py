import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import anygrad


@pytest.mark.backends("numpy", "cupy")
def test_fashion_mnist_example_classifies_bright_and_dark_images(backend, tmp_path, capsys):
    labels = np.arange(20, dtype=np.uint8) % 2
    images = np.random.default_rng(0).integers(0, 128, (20, 28, 28)) + 127 * labels[:, None, None]
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{name}-ubyte").write_bytes(header + array.astype("u1").tobytes())
    main = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fashion_mnist.py"))["main"]
    anygrad.set_backend("numpy")
    main(["--backend", backend, "--data", str(tmp_path), "--epochs", "20"])
    assert anygrad.get_backend() == backend
    epochs = re.findall(r"loss (\S+), test accuracy (\S+)%", capsys.readouterr().out)
    assert len(epochs) == 20 and float(epochs[-1][0]) < 0.05 and epochs[-1][1] == "100.0"
