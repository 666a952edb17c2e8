"""Tokenization and bag-of-words encoding."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np

from anygrad.core.sparse import HostCsr

_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}\N{MODIFIER LETTER APOSTROPHE}"
# Full NFKC would also rewrite fractions and superscripts, and so change IMDB's vocabulary.
_PRESENTATION_FORMS = ("<compat>", "<font>", "<narrow>", "<wide>")
_LINE_BREAK = re.compile(r"<\s*br\s*(?:/\s*)?>")
_OUTER_APOSTROPHE = re.compile(r"'(?:(?![^ '])|(?<![^ ']'))")
_LEADING_MARKS = re.compile(r"(?<![^ '])[^\w ']+")


class _TranslationTable(dict[int, str]):
    """A table for `str.translate` that computes each entry on first use."""

    def __init__(self, translate_character: Callable[[str], str]) -> None:
        self._translate_character = translate_character

    def __missing__(self, code_point: int) -> str:
        self[code_point] = replacement = self._translate_character(chr(code_point))
        return replacement


def _normalize_character(character: str) -> str:
    """Drop an invisible character, and expand a ligature or a width variant."""
    if character == "\N{ZERO WIDTH SPACE}":
        return " "
    is_selector = "VARIATION SELECTOR" in unicodedata.name(character, "")
    if is_selector or unicodedata.category(character) == "Cf":
        return ""
    if unicodedata.decomposition(character).startswith(_PRESENTATION_FORMS):
        return unicodedata.normalize("NFKC", character)
    return character


def _replace_separator(character: str) -> str:
    if character in _APOSTROPHES:
        return "'"
    is_mark = unicodedata.category(character).startswith("M")
    return character if is_mark or character.isalnum() else " "


_NORMALIZATION_TABLE = _TranslationTable(_normalize_character)
_SEPARATOR_TABLE = _TranslationTable(_replace_separator)


def tokenize_text(text: str) -> list[str]:
    """Return the lower-case NFC runs of letters and digits, with marks and inner apostrophes."""
    is_ascii = text.isascii()
    if not is_ascii:
        text = unicodedata.normalize("NFC", text.translate(_NORMALIZATION_TABLE).lower())
    # Several times faster than matching each word with a regular expression.
    text = _LINE_BREAK.sub(" ", text.lower()).translate(_SEPARATOR_TABLE)
    if not is_ascii:
        text = _LEADING_MARKS.sub("", text)
    return _OUTER_APOSTROPHE.sub(" ", text).split()


def build_vocabulary(texts: Iterable[str], count: int) -> list[str]:
    """Return the `count` most frequent words, by descending frequency and then alphabetically."""
    counts = Counter(chain.from_iterable(map(tokenize_text, texts)))
    return sorted(counts, key=lambda word: (-counts[word], word))[:count]


def encode_bags_of_words(texts: Sequence[str], vocabulary: list[str]) -> HostCsr:
    """Return one CSR row per text, with 1 in column `i` if the text contains `vocabulary[i]`."""
    column_by_word = {word: column for column, word in enumerate(vocabulary)}
    column_sets = (set(map(column_by_word.get, tokenize_text(text))) - {None} for text in texts)
    rows = [np.sort(np.fromiter(columns, np.int32)) for columns in column_sets]
    columns = np.concatenate(rows)
    return HostCsr(np.array([len(row) for row in rows]), columns, np.ones(len(columns), bool))
