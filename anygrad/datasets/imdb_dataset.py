"""The IMDB sentiment dataset of Maas, Daly, Pham, Huang, Ng and Potts (ACL 2011)."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from anygrad.backend import DeviceLike, resolve_backend
from anygrad.backend.dtypes import float32
from anygrad.core.sparse import SparseTensor
from anygrad.datasets.archives import ArchiveMembers, read_members
from anygrad.datasets.download import RemoteFile
from anygrad.datasets.tokenization import build_vocabulary, encode_bags_of_words
from anygrad.ops import as_tensor
from anygrad.utils.data import TensorDataset

ARCHIVE = RemoteFile(
    "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz",
    "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe",
)

_REVIEW_PATH_PATTERN = re.compile(
    r"(?:.*/)?(?P<directory>(?:train|test)/(?:neg|pos))/(?P<id>\d+)_\d+\.txt"
)
_DIRECTORIES = ("train/neg", "train/pos", "test/neg", "test/pos")


@dataclass(frozen=True, repr=False)
class Reviews:
    """The result of `imdb`.

    Attributes:
        train: The training set of `(row, label)` pairs.
        test: The test set of `(row, label)` pairs.
        vocabulary: The word of each column, most frequent first.
    """

    train: TensorDataset
    test: TensorDataset
    vocabulary: list[str]

    def __repr__(self) -> str:
        return (
            f"Reviews(train: {len(self.train)} rows, test: {len(self.test)} rows, "
            f"vocabulary: {len(self.vocabulary)} words)"
        )


def imdb(
    path: str | os.PathLike[str] | None = None,
    num_words: int = 10000,
    device: DeviceLike = None,
    *,
    sparse: bool = False,
) -> Reviews:
    """Load the IMDB reviews as binary bag-of-words rows.

    The rows are sorted by label, negative first, so create a validation set with `random_split`.

    Args:
        path: `aclImdb_v1.tar.gz`, the directory extracted from it, or a tar or zip archive of that
            directory. By default, the archive is downloaded once and cached.
        num_words: The number of columns, one for each of the most frequent training words.
        device: The device of the tensors. Defaults to the current backend.
        sparse: Whether the rows are a sparse tensor, which takes 25 MB per split instead of 1 GB.

    Returns:
        `Reviews`, with float32 0/1 rows, and labels of shape `(N, 1)` that are 1 if positive.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If `num_words` is not a positive integer, or the data is corrupt or incomplete.
        ImportError: If a download is required and pooch is not installed.
        OSError: If the download fails.
    """
    if not isinstance(num_words, Integral) or num_words < 1:
        raise ValueError(f"num_words must be a positive integer, got {num_words!r}")
    backend = resolve_backend(device)
    texts = _read_reviews(ARCHIVE.fetch_file() if path is None else Path(path).expanduser())
    vocabulary = build_vocabulary(texts["train/neg"] + texts["train/pos"], num_words)

    def load_split(name: str) -> TensorDataset:
        negative, positive = texts[f"{name}/neg"], texts[f"{name}/pos"]
        labels = as_tensor([[0.0]] * len(negative) + [[1.0]] * len(positive), float32, backend)
        bags = encode_bags_of_words(negative + positive, vocabulary)
        rows = SparseTensor(bags, (len(labels), num_words), float32, backend)
        return TensorDataset(rows if sparse else rows.to_dense(), labels)

    return Reviews(load_split("train"), load_split("test"), vocabulary)


def _read_reviews(path: Path) -> dict[str, list[str]]:
    """Return each directory's reviews, sorted by id."""
    advice = f"pass the archive from {ARCHIVE.url}, or a complete extraction of it"
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; {advice}")
    # Read every file first, so that a corrupt archive is reported as such.
    files = list(
        _read_directory(path)
        if path.is_dir()
        else read_members(path, _REVIEW_PATH_PATTERN, ARCHIVE.url)
    )
    reviews: dict[str, dict[int, tuple[str, str]]] = {name: {} for name in _DIRECTORIES}
    for match, content in files:
        reviews_by_id, review_id = reviews[match["directory"]], int(match["id"])
        if review_id in reviews_by_id:
            raise ValueError(
                f"{path} has duplicate reviews: {reviews_by_id[review_id][0]} and {match[0]} "
                f"both have id {review_id}; remove one copy, or {advice}"
            )
        try:
            reviews_by_id[review_id] = match[0], _decode_review(content)
        except ValueError as error:
            raise ValueError(
                f"{match[0]} in {path} is not UTF-8 text ({error}); convert it, or {advice}"
            ) from error
    # Extraction onto a full disk creates every remaining file, with no content.
    if len(empty_names := [match[0] for match, content in files if not content]) > 1:
        raise ValueError(
            f"{path} is incomplete: {len(empty_names)} reviews are empty files, "
            f"such as {empty_names[0]}; {advice}"
        )
    _check_counts(path, {name: len(reviews[name]) for name in _DIRECTORIES}, advice)
    return {
        name: [text for _, (_, text) in sorted(reviews_by_id.items())]
        for name, reviews_by_id in reviews.items()
    }


def _decode_review(content: bytes) -> str:
    if b"\0" in content:  # UTF-16, or blocks that an interrupted copy never wrote.
        raise ValueError("it contains NUL bytes")
    return content.decode()


def _check_counts(path: Path, counts: dict[str, int], advice: str) -> None:
    """Reject a partial copy. The dataset is balanced by split and by label, as a subset must be."""
    if missing := [name for name, count in counts.items() if not count]:
        raise ValueError(f"{path} has no IMDB reviews in {', '.join(missing)}; {advice}")
    train_count = counts["train/neg"] + counts["train/pos"]
    negative_count = counts["train/neg"] + counts["test/neg"]
    if not 2 * train_count == 2 * negative_count == sum(counts.values()):
        raise ValueError(
            f"{path} is incomplete: its review counts are {counts}, but IMDB has as many train "
            f"as test and as many neg as pos reviews (12,500 per directory); {advice}"
        )


def _read_directory(path: Path) -> ArchiveMembers:
    root = path / "aclImdb" if (path / "aclImdb").is_dir() else path
    for directory in _DIRECTORIES:
        for file in (root / directory).glob("*.txt"):
            if match := _REVIEW_PATH_PATTERN.fullmatch(f"{directory}/{file.name}"):
                yield match, file.read_bytes()
