import math

import numpy as np
import pytest

from anygrad.tuning.param_grid import expand_grid
from anygrad.tuning.scoring import compute_standard_error
from anygrad.tuning.selection import find_lowest_error, find_simplest_config
from anygrad.tuning.splits import (
    get_class_indices,
    make_folds,
    make_holdout_split,
    make_stratified_order,
)

pytestmark = pytest.mark.backends("numpy")

LABELS = np.repeat([0, 1, 2], [80, 15, 5])


@pytest.mark.parametrize("targets", [LABELS, LABELS[:, None] * 1.0, np.eye(3)[LABELS], LABELS - 1])
@pytest.mark.parametrize("seed", range(3))
def test_splits_are_stratified(targets, seed):
    classes, rng = get_class_indices(targets), np.random.default_rng(seed)
    folds = make_folds(classes, 5, rng)
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(range(100))
    for training, validation in [*folds, make_holdout_split(classes, 0.2, rng)]:
        assert sorted([*training, *validation]) == list(range(100))
        assert np.bincount(LABELS[validation]).tolist() == [16, 3, 1]
    assert np.bincount(LABELS[make_stratified_order(classes, rng)[:40]]).tolist() == [32, 6, 2]


@pytest.mark.parametrize("targets", [np.linspace(0, 1, 100), np.arange(100), np.ones((100, 2))])
def test_holdout_of_sorted_regression_targets_is_shuffled(targets):
    validation = make_holdout_split(
        get_class_indices(targets), 0.3, np.random.default_rng(0)
    ).validation
    assert len(validation) == 30 and validation.min() < 20 and validation.max() > 80


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        (1, "from 2 to the 100"),
        (101, "from 2 to the 100"),
        (2.5, "from 2 to the 100"),
        ([], "empty"),
        ([([0, 1], [1, 2])], "row 1 in both its training and validation indices"),
        ([([0], [-1])], "from 0 to 99"),
        ([([True], [False])], "row indices"),
        ([0, 1], "must be a pair"),
    ],
)
def test_make_folds_rejects_invalid_folds(folds, message):
    with pytest.raises(ValueError, match=message):
        make_folds(LABELS, folds, np.random.default_rng(0))


def test_selection_skips_non_finite_errors_and_breaks_ties():
    errors = [math.nan, 0.30, 0.20, 0.20, 0.24, 0.26]
    assert find_lowest_error(errors) == 2 and find_lowest_error([math.nan, math.inf]) is None
    assert find_simplest_config(errors, 0.25, [0, 1, 9, 8, 7, 2]) == 4
    assert find_simplest_config(errors, 0.25, [0] * 6) == 2


def test_standard_error_matches_closed_form():
    values = [1.0, 2.0, 4.0, 9.0]
    assert compute_standard_error(values) == pytest.approx(np.std(values, ddof=1) / 2)
    assert compute_standard_error([1, 3], [3, 1]) == pytest.approx(0.75)
    assert math.isnan(compute_standard_error([1.0, math.nan]))


def test_expand_grid_returns_cartesian_product_of_python_scalars():
    configs = expand_grid({"a": np.array([1, 2]), "b": iter("xy")})
    assert [tuple(config.values()) for config in configs] == [
        (1, "x"),
        (1, "y"),
        (2, "x"),
        (2, "y"),
    ]
    assert type(configs[0]["a"]) is int and expand_grid(configs) == configs


@pytest.mark.parametrize("grid", [{"a": 1}, {"a": "xy"}, {"a": []}, [], [1], [{"a": 1}, {"b": 1}]])
def test_expand_grid_rejects_invalid_grid(grid):
    with pytest.raises((TypeError, ValueError), match="grid"):
        expand_grid(grid)
