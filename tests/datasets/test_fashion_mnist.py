import gzip
import hashlib
import shutil
import tarfile

import numpy as np
import pytest

import anygrad
from anygrad.datasets import fashion_mnist, fashion_mnist_dataset

LABELS = "train-labels-idx1-ubyte.gz"


def encode_idx(values):
    values = np.uint8(values)
    header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
    return header + values.tobytes()


@pytest.fixture
def directory(tmp_path):
    for prefix, labels in [("train", [9, 0, 3]), ("t10k", [1, 2])]:
        images = np.zeros((len(labels), 28, 28))
        images[1, 2, 3] = 255
        for name, values in [("images-idx3", images), ("labels-idx1", labels)]:
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(encode_idx(values)))
    return tmp_path


@pytest.mark.parametrize(
    "suffix", [None, "", ".gz"], ids=["compressed", "decompressed", "misnamed"]
)
def test_images_are_scaled_and_labels_are_integers(directory, suffix):
    for file in list(directory.iterdir()) if suffix is not None else ():
        file.write_bytes(gzip.decompress(file.read_bytes()))
        file.rename(file.with_suffix(suffix))
    data = fashion_mnist(directory)
    images, labels = data.train.tensors
    assert (images.shape, images.dtype) == ((3, 1, 28, 28), anygrad.float32)
    assert images[1, 0, 2, 3].item() == images.sum().item() == 1
    assert (labels.tolist(), labels.dtype) == ([9, 0, 3], anygrad.int64)
    assert images.device == labels.device == anygrad.ones(1).device
    assert (len(data.test), data.classes[9]) == (2, "Ankle boot")


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(encode_idx([9, 0, 3]))[:-9],
        encode_idx([9, 0, 3])[:-1],
        encode_idx([9, 0, 3])[:6],
        encode_idx([9, 0]),
        encode_idx([9, 0, 10]),
        b"<html>",
        b"",
        gzip.compress(encode_idx([9, 0, 3])) * 2,
    ],
    ids=[
        "truncated gzip",
        "truncated values",
        "truncated header",
        "too few labels",
        "label out of range",
        "HTML",
        "empty",
        "concatenated",
    ],
)
def test_corrupt_file_error_includes_file_name(directory, content):
    (directory / LABELS).write_bytes(content)
    with pytest.raises(ValueError, match=f"{LABELS}.*download it again"):
        fashion_mnist(directory)


def test_missing_file_error_includes_file_name(directory):
    (directory / LABELS).unlink()
    with pytest.raises(FileNotFoundError, match=LABELS):
        fashion_mnist(directory)


@pytest.mark.backends("numpy")
def test_each_file_is_downloaded_once_and_checksummed(directory, server, cache, monkeypatch):
    server.files = {file.name: file.read_bytes() for file in directory.glob("*.gz")}
    checksums = {name[:-3]: hashlib.sha256(body).hexdigest() for name, body in server.files.items()}
    monkeypatch.setattr(fashion_mnist_dataset, "BASE_URL", server.url)
    monkeypatch.setattr(fashion_mnist_dataset, "CHECKSUMS", checksums)
    server.failure_mode = "corrupt"
    with pytest.raises(OSError, match="could not download train-images"):
        fashion_mnist()
    assert not list(cache.iterdir())
    server.failure_mode, server.request_count = None, 0
    assert len(fashion_mnist().train) == len(fashion_mnist().train) == 3
    assert server.request_count == 4


@pytest.mark.parametrize("archive_format", ["tar", "gztar", "zip"])
def test_archive_matches_the_directory(directory, tmp_path_factory, archive_format):
    (directory / LABELS).with_suffix("").write_bytes(encode_idx([9, 0, 3]))
    base_name = str(tmp_path_factory.mktemp("archive") / "fashion")
    actual = fashion_mnist(shutil.make_archive(base_name, archive_format, directory))
    expected = fashion_mnist(directory)
    assert all(map(anygrad.equal, actual.train.tensors, expected.train.tensors))
    assert all(map(anygrad.equal, actual.test.tensors, expected.test.tensors))


@pytest.mark.parametrize("second_name", ["data", "backup"])
def test_archive_with_two_copies_is_rejected(directory, tmp_path_factory, second_name):
    path = tmp_path_factory.mktemp("archive") / "fashion.tar"
    with tarfile.open(path, "w") as archive:
        archive.add(directory, "data")
        archive.add(directory, second_name)
    with pytest.raises(ValueError, match="are duplicates"):
        fashion_mnist(path)


@pytest.mark.parametrize("shape", [(0, 28, 28), (3, 14, 56)])
def test_wrong_image_shape_is_rejected(directory, shape):
    (directory / "train-images-idx3-ubyte.gz").write_bytes(encode_idx(np.zeros(shape)))
    with pytest.raises(ValueError, match=r"train-images.*expected one or more images"):
        fashion_mnist(directory)
