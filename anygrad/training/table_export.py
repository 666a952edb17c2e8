"""Exports tables to CSV and pandas."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterable
from importlib import import_module
from typing import Any

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv(
    path: str | os.PathLike[str], header: Iterable[Any], rows: Iterable[Iterable[Any]]
) -> None:
    """Write numbers at full precision, and escape strings that a spreadsheet would evaluate."""
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_escape_cell, row) for row in (header, *rows))


def _escape_cell(value: Any) -> Any:
    is_formula = isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_PREFIXES) or value.startswith(("\t", "\r"))
    )
    return f"'{value}" if is_formula else value


def import_pandas() -> Any:
    try:
        return import_module("pandas")
    except ImportError as error:
        raise ImportError("to_pandas requires pandas; run `pip install pandas`") from error
