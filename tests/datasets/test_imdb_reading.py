import gzip
import shutil
import tarfile
import tracemalloc
import unicodedata
import zipfile
from pathlib import Path

import pytest

import anygrad
from anygrad.datasets import imdb
from anygrad.datasets.tokenization import tokenize_text

numpy_only = pytest.mark.backends("numpy")


@pytest.fixture
def archive(write_archive):
    return write_archive("reviews.tar.gz")


def get_contents(reviews):
    tensors = (*reviews.train.tensors, *reviews.test.tensors)
    return reviews.vocabulary, [tensor.tolist() for tensor in tensors]


def test_imdb_returns_binary_rows_and_labels(archive):
    reviews = imdb(archive, num_words=5)
    assert reviews.vocabulary == ["a", "film", "great", "dull", "fine"]
    assert [tensor.tolist() for tensor in reviews.train.tensors] == [
        [[1, 1, 0, 1, 0], [1, 1, 0, 0, 1], [1, 1, 1, 0, 0]],
        [[0], [1], [1]],
    ]
    assert [tensor.tolist() for tensor in reviews.test.tensors] == [
        [[0, 0, 0, 1, 0], [0, 0, 0, 0, 0], [0, 0, 1, 0, 0]],
        [[0], [0], [1]],
    ]
    for tensor in (*reviews.train.tensors, *reviews.test.tensors):
        assert (tensor.dtype, tensor.device) == (anygrad.float32, anygrad.zeros(1).device)
    assert repr(reviews) == "Reviews(train: 3 rows, test: 3 rows, vocabulary: 5 words)"
    assert list(archive.parent.iterdir()) == [archive]


def test_vocabulary_uses_labeled_training_reviews_and_extra_columns_are_zero(archive):
    reviews = imdb(str(archive), num_words=8)
    assert reviews.vocabulary == ["a", "film", "great", "dull", "fine", "it's"]
    assert reviews.train.tensors[0].sum(0).tolist() == [3, 3, 1, 1, 1, 1, 0, 0]


def test_tensors_are_created_on_requested_device(archive):
    assert imdb(archive, 3, device="cpu").test.tensors[0].device.type == "cpu"


@numpy_only
def test_dataset_is_independent_of_archive_member_order(archive, write_archive, files):
    reversed_archive = write_archive("backwards.tar.gz", dict(reversed(files.items())))
    assert get_contents(imdb(reversed_archive, 5)) == get_contents(imdb(archive, 5))


@numpy_only
@pytest.mark.parametrize("subdirectory", ["aclImdb", "."])
def test_extracted_directory_matches_archive(archive, files, tmp_path, subdirectory):
    for name, text in files.items():
        file = tmp_path / "aclImdb" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert get_contents(imdb(tmp_path / subdirectory, 8)) == get_contents(imdb(archive, 8))


@numpy_only
def test_dense_rows_are_not_copied(archive):
    tracemalloc.start()
    try:
        reviews = imdb(archive, num_words=1_000_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * 4 * (reviews.train.tensors[0].numel() + reviews.test.tensors[0].numel())


@numpy_only
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don't 'quote' the dogs' ''bowl''", ["don't", "quote", "the", "dogs", "bowl"]),
        ("10/10...well-made_film", ["10", "10", "well", "made", "film"]),
        ("CLICHÉ\x85it\u2019s\u2014so\x96so", ["cliché", "it's", "so", "so"]),
        ("CLICHE\u0301S cafe\u0301's nai\u0308ve", ["clichés", "café's", "naïve"]),
        ("a<br\xa0/>b<BR>c<br/>d<\u200bbr\u202f/ >e br", ["a", "b", "c", "d", "e", "br"]),
        ("\ufeffwon\xadder\u2060ful\u200bfilm", ["wonderful", "film"]),
        ("\ufb01lm \uff26\uff49lm it\u02bcs it\uff07s", ["film", "film", "it's", "it's"]),
        ("q\u0303's हिन्दी \u2764\ufe0f \u0301a", ["q\u0303's", "हिन्दी", "a"]),
        ("8½ alien³ 1º it\xb4s", ["8½", "alien³", "1º", "it", "s"]),
    ],
)
def test_tokenize_text_normalizes_and_splits_words(text, expected):
    assert tokenize_text(text) == expected


CORRUPTIONS = {
    "truncated to half": lambda data: data[: len(data) // 2],
    "last byte missing": lambda data: data[:-1],
    "wrong checksum": lambda data: data[:-8] + bytes([data[-8] ^ 1]) + data[-7:],
    "scrambled": lambda data: data[:100] + data[:99:-1],
    "empty file": lambda data: b"",
    "web page": lambda data: b"<html>Not found</html>",
    "gzip without tar": lambda data: gzip.compress(b"text" * 1000),
}


@numpy_only
@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_archive_is_rejected(archive, corrupt):
    archive.write_bytes(corrupt(archive.read_bytes()))
    with pytest.raises(ValueError, match=r"reviews\.tar\.gz is truncated, corrupt or not"):
        imdb(archive)
    assert list(archive.parent.iterdir()) == [archive]


@numpy_only
@pytest.mark.parametrize(
    ("members", "missing"),
    [
        ({}, "train/neg, train/pos, test/neg, test/pos"),
        ({"images/cat.txt": "cat"}, "train/neg, train/pos, test/neg, test/pos"),
        ({"train/neg/0_1.txt": "a", "train/pos/0_9.txt": "b", "test/neg/0_1.txt": "c"}, "test/pos"),
    ],
)
def test_archive_without_reviews_is_rejected(write_archive, members, missing):
    with pytest.raises(ValueError, match=f"no IMDB reviews in {missing};"):
        imdb(write_archive("other.tar.gz", members))


@numpy_only
def test_imdb_rejects_invalid_arguments(archive, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        imdb(tmp_path / "absent")
    with pytest.raises(ValueError, match="no IMDB reviews"):
        imdb(tmp_path)
    for num_words in (0, -1, 2.5, None):
        with pytest.raises(ValueError, match="num_words must be a positive integer"):
            imdb(archive, num_words)


def test_sparse_rows_equal_dense_rows(archive):
    dense, sparse = imdb(archive, 8), imdb(archive, 8, sparse=True)
    assert sparse.train.tensors[0].is_sparse and sparse.vocabulary == dense.vocabulary
    assert sparse.test.tensors[0].to_dense().tolist() == dense.test.tensors[0].tolist()


@pytest.fixture
def directory(tmp_path):
    """An extracted dataset with 5 reviews in each directory."""
    for name in ("train/neg", "train/pos", "test/neg", "test/pos"):
        (tmp_path / "aclImdb" / name).mkdir(parents=True)
        for index in range(5):
            review = tmp_path / "aclImdb" / name / f"{index}_5.txt"
            review.write_text(f"{name}<br />cliché {index}", encoding="utf-8")
    return tmp_path / "aclImdb"


def pack_directory(directory, archive_format):
    if archive_format is None:
        return directory
    return shutil.make_archive(str(directory), archive_format, directory.parent, directory.name)


@numpy_only
@pytest.mark.parametrize("archive_format", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_archive_formats_match_the_directory(directory, archive_format):
    assert get_contents(imdb(pack_directory(directory, archive_format), 9)) == get_contents(
        imdb(directory, 9)
    )


@numpy_only
def test_zip_with_backslashes_and_macos_metadata_loads(directory, tmp_path):
    with zipfile.ZipFile(tmp_path / "reviews.zip", "w") as archive:
        for file in directory.rglob("*.txt"):
            name = file.relative_to(tmp_path)
            archive.writestr("\\".join(name.parts), file.read_bytes())
            archive.writestr(f"__MACOSX/{name.parent.as_posix()}/._{name.name}", b"\0\5")
    assert get_contents(imdb(tmp_path / "reviews.zip", 9)) == get_contents(imdb(directory, 9))


@numpy_only
@pytest.mark.parametrize("archive_format", [None, "gztar", "zip"])
@pytest.mark.parametrize("pattern", ["train/pos/4_*", "test/*/[1-4]_*", "*/neg/[01]_*"])
def test_partial_source_is_rejected(directory, archive_format, pattern):
    for file in list(directory.glob(pattern)):
        file.unlink()
    with pytest.raises(ValueError, match=r"is incomplete: its review counts are \{'train/neg'"):
        imdb(pack_directory(directory, archive_format))


@numpy_only
@pytest.mark.parametrize("second_name", ["aclImdb", "backup/aclImdb"])
def test_archive_with_two_copies_is_rejected(directory, tmp_path, second_name):
    with tarfile.open(tmp_path / "reviews.tar", "w") as archive:
        archive.add(directory, "aclImdb")
        archive.add(directory, second_name)
    with pytest.raises(ValueError, match=f"duplicate reviews: aclImdb/.* and {second_name}/"):
        imdb(tmp_path / "reviews.tar")


@numpy_only
@pytest.mark.parametrize("archive_format", [None, "zip"])
def test_duplicate_id_is_rejected(directory, archive_format):
    (directory / "test/pos/0_9.txt").write_text("another review")
    with pytest.raises(ValueError, match="both have id 0"):
        imdb(pack_directory(directory, archive_format))


@numpy_only
@pytest.mark.parametrize("archive_format", ["tar", "bztar", "xztar", "zip"])
def test_truncated_archive_is_rejected(directory, archive_format):
    path = Path(pack_directory(directory, archive_format))
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match="truncated, corrupt or not a tar or zip"):
        imdb(path)


@numpy_only
def test_tar_without_end_marker_or_with_trailing_data_is_rejected(directory):
    path = Path(pack_directory(directory, "tar"))
    content = path.read_bytes()
    with tarfile.open(path) as archive:
        last_offset = archive.getmembers()[-1].offset
    for corrupt_content, cause in [
        (content[:last_offset], "marker"),
        (content * 2, "second archive"),
    ]:
        path.write_bytes(corrupt_content)
        with pytest.raises(ValueError, match=cause):
            imdb(path)


@numpy_only
def test_unicode_variants_give_the_same_dataset(directory):
    expected = get_contents(imdb(directory, 9))
    for file in directory.rglob("[02]_5.txt"):
        text = unicodedata.normalize("NFD", file.read_text(encoding="utf-8"))
        file.write_text(text.replace(" ", "\xa0"), encoding="utf-8-sig")
    assert get_contents(imdb(directory, 9)) == expected


@numpy_only
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_review_error_includes_file_name(directory, encoding):
    (directory / "test/neg/3_5.txt").write_text("a cliché", encoding=encoding)
    with pytest.raises(ValueError, match=r"test/neg/3_5\.txt in .* is not UTF-8"):
        imdb(directory)


@numpy_only
def test_extraction_onto_a_full_disk_is_rejected(directory):
    for file in directory.glob("train/pos/[2-4]_*"):
        file.write_bytes(b"")
    with pytest.raises(ValueError, match="is incomplete: 3 reviews are empty files"):
        imdb(directory)
