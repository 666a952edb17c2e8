"""Fashion-MNIST, by Xiao, Rasul and Vollgraf (2017)."""

from __future__ import annotations

import gzip
import itertools
import math
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import DeviceLike, resolve_backend
from anygrad.datasets.archives import read_members
from anygrad.datasets.download import RemoteFile
from anygrad.ops import as_tensor
from anygrad.utils.data import TensorDataset

BASE_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
CHECKSUMS = {
    "train-images-idx3-ubyte": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip

_FILE_NAMES = tuple(CHECKSUMS)
_IMAGE_SHAPE = (28, 28)
_MEMBER_PATTERN = re.compile(rf"(?:.*/)?(?P<name>{'|'.join(_FILE_NAMES)})(?:\.gz)?")


class _IdxFile(NamedTuple):
    path: Path
    content: bytes


@dataclass(frozen=True, repr=False)
class Images:
    """The result of `fashion_mnist`.

    Attributes:
        train: The training set of `(image, label)` pairs.
        test: The test set of `(image, label)` pairs.
        classes: The class names, indexed by label.
    """

    train: TensorDataset
    test: TensorDataset
    classes: list[str]

    def __repr__(self) -> str:
        return (
            f"Images(train: {len(self.train)} images, test: {len(self.test)} images, "
            f"classes: {len(self.classes)})"
        )


def fashion_mnist(path: str | os.PathLike[str] | None = None, device: DeviceLike = None) -> Images:
    """Load Fashion-MNIST.

    Args:
        path: A directory, or a tar or zip archive, with the four IDX files, gzipped or not. By
            default, they are downloaded once and cached.
        device: The device of the tensors. Defaults to the current backend.

    Returns:
        `Images`, with float32 images of shape `(N, 1, 28, 28)` in `[0, 1]`, and int64 labels.

    Raises:
        FileNotFoundError: If `path` lacks one of the files.
        ValueError: If a file is corrupt or duplicated.
        ImportError: If a download is required and pooch is not installed.
        OSError: If the download fails.
    """
    backend = resolve_backend(device)
    files = _read_files(None if path is None else Path(path).expanduser())

    def load_split(prefix: str) -> TensorDataset:
        images_file = files[f"{prefix}-images-idx3-ubyte"]
        labels_file = files[f"{prefix}-labels-idx1-ubyte"]
        images, labels = _parse_idx(images_file, ndim=3), _parse_idx(labels_file, ndim=1)
        if not len(images) or images.shape[1:] != _IMAGE_SHAPE:
            raise ValueError(
                f"{images_file.path} has shape {images.shape}, expected one or more images of "
                f"shape {_IMAGE_SHAPE}; download it again from {BASE_URL}"
            )
        if len(labels) != len(images) or labels.max(initial=0) >= len(CLASSES):
            raise ValueError(
                f"{labels_file.path} must contain a label below {len(CLASSES)} for each of "
                f"{len(images)} images; download it again from {BASE_URL}"
            )
        columns = images[:, None] / np.float32(255), labels.astype(np.int64)
        return TensorDataset(*(as_tensor(x, device="cpu").to(backend) for x in columns))

    return Images(load_split("train"), load_split("t10k"), list(CLASSES))


def _read_files(path: Path | None) -> dict[str, _IdxFile]:
    """Return the four files, by name without `.gz`."""
    files: dict[str, _IdxFile] = {}
    advice = f"pass a directory or an archive with one copy of the four files from {BASE_URL}"
    if path is None:
        for name in _FILE_NAMES:
            file = RemoteFile(f"{BASE_URL}{name}.gz", CHECKSUMS[name]).fetch_file()
            files[name] = _IdxFile(file, file.read_bytes())
    elif path.is_file():
        for match, content in read_members(path, _MEMBER_PATTERN, BASE_URL):
            member = _IdxFile(path / match[0], content)
            previous = files.setdefault(match["name"], member)
            is_gzip_pair = match[0].endswith(".gz") != (previous.path.suffix == ".gz")
            is_gzip_pair &= previous.path.parent == member.path.parent  # From `gunzip --keep`.
            if previous is not member and not is_gzip_pair:
                raise ValueError(f"{previous.path} and {member.path} are duplicates; {advice}")
    else:
        for name, suffix in itertools.product(_FILE_NAMES, (".gz", "")):
            if name not in files and (file := path / f"{name}{suffix}").is_file():
                files[name] = _IdxFile(file, file.read_bytes())
    if missing := [f"{name}.gz" for name in _FILE_NAMES if name not in files]:
        raise FileNotFoundError(f"{path} is missing {', '.join(missing)}; {advice}")
    return files


def _parse_idx(file: _IdxFile, ndim: int) -> NDArray[np.uint8]:
    """Parse an IDX file of bytes: a type code, big-endian sizes, and then the values."""
    content = file.content
    try:
        if content.startswith(b"\x1f\x8b"):  # Browsers may decompress a file and keep its name.
            content = gzip.decompress(content)
        if not content.startswith(bytes([0, 0, 8, ndim])):
            raise ValueError(f"expected magic number 0x0000080{ndim}, got 0x{content[:4].hex()}")
        shape = np.frombuffer(content, ">u4", ndim, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * ndim)
        if values.size != math.prod(shape):
            raise ValueError(f"it has {values.size} values for the shape {shape}")
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(
            f"{file.path} is truncated, corrupt or not an IDX file ({error}); "
            f"download it again from {BASE_URL}"
        ) from error
    return values.reshape(shape)
