"""Expansion and formatting of hyperparameter grids."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import product
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from anygrad.core.tensor import Tensor

Options: TypeAlias = Mapping[str, Any]
Grid: TypeAlias = Mapping[str, Iterable[Any]] | Sequence[Options]


def expand_grid(grid: Grid) -> list[dict[str, Any]]:
    """Return the configurations of `grid`. In a dict of lists, the last key varies fastest."""
    if isinstance(grid, Mapping):
        columns = [_list_option_values(name, values) for name, values in grid.items()]
        configs = [dict(zip(grid, values, strict=True)) for values in product(*columns)]
    elif isinstance(grid, Sequence) and all(isinstance(options, Mapping) for options in grid):
        configs = [
            {name: _to_python_scalar(value) for name, value in options.items()} for options in grid
        ]
    else:
        raise TypeError(
            "grid must be a dict of lists, such as {'decay': [0, 0.01]}, or a list of dicts, "
            f"got {grid!r:.80}"
        )
    if not configs:
        raise ValueError("grid is empty; pass at least one configuration")
    for options in configs:
        if options.keys() != configs[0].keys():
            raise ValueError(
                "every dict in grid must have the same keys, "
                f"got {list(configs[0])} and {list(options)}"
            )
    return configs


def format_label(value: Any) -> str:
    """Return a short label for an option's value."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(getattr(value, "__name__", value))


def format_options(options: Options) -> str:
    return ", ".join(f"{name}={format_label(value)}" for name, value in options.items())


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _list_option_values(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise TypeError(f"grid[{name!r}] must be a list of the values to try, got {values!r:.80}")
    value_list = (
        values.tolist()
        if isinstance(values, Tensor)
        else [_to_python_scalar(value) for value in values]
    )
    if not value_list:
        raise ValueError(f"grid[{name!r}] is empty; pass at least one value")
    return value_list


def _to_python_scalar(value: Any) -> Any:
    """Unwrap a NumPy scalar, as from `np.logspace`, whose `repr` would include its type."""
    return value.item() if isinstance(value, np.generic) else value
