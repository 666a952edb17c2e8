"""`fit` on DataFrames: columns are matched by name, and errors name the column."""

from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad import History, evaluate, fit, nn, optim
from anygrad.regularization import sparsity
from anygrad.training import predict, rows_of

pd = pytest.importorskip("pandas")

DATAFRAME = pd.DataFrame(
    {
        "age": [3, 1, 4, 1, 5, 2],
        "size": [0.5, -1, 0.25, 2, 0, 1],
        "is_new": [True, False, True, True, False, False],
        "y": [1, 0, 1, 0, 1, 0],
    },
    index=list("abcdef"),
)
INPUTS = DATAFRAME.drop(columns="y")
X, Y = INPUTS.to_numpy(float), DATAFRAME[["y"]].to_numpy(float)


def run_fit(data, model=None, loss_fn=F.binary_cross_entropy_with_logits, **options):
    anygrad.manual_seed(0)
    model = model or nn.Linear(3, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    return model, fit(model, loss_fn, optimizer, data, epochs=2, **options)


def test_dataframe_inputs_match_arrays():
    expected = run_fit((X, Y), metrics="accuracy")[1]
    nullable = DATAFRAME.convert_dtypes().astype({"size": object})
    for data, target in [
        (DATAFRAME, "y"),
        (DATAFRAME, ["y"]),
        ((INPUTS, DATAFRAME.y), None),
        (nullable, "y"),
    ]:
        assert run_fit(data, target=target, metrics="accuracy")[1] == expected


def test_custom_loss_never_broadcasts_a_target_column():
    def compute_squared_error(output, target):
        return (output - target).square().mean()

    with pytest.raises(ValueError, match=r"target=\[name\]"):
        run_fit(DATAFRAME, loss_fn=compute_squared_error, target="y")
    expected = run_fit(DATAFRAME, loss_fn=F.mse_loss, target="y")[1]["loss"]
    assert run_fit(DATAFRAME, loss_fn=compute_squared_error, target=["y"])[1][
        "loss"
    ] == pytest.approx(expected)


def test_integer_columns_become_float_unless_the_model_has_an_embedding():
    frame = DATAFRAME[["age", "y"]]
    for model in (nn.Linear(1, 2), nn.Sequential(nn.Embedding(6, 2), nn.Flatten())):
        history = run_fit(frame, model, F.cross_entropy, target="y")[1]
        assert history["loss"][1] < history["loss"][0]


def test_sample_weight_column_is_excluded_from_features():
    frame, weights = DATAFRAME.assign(w=np.arange(6.0)), np.arange(6)
    history = run_fit(frame, target="y", sample_weight="w", validation_data=frame)[1]
    rows = rows_of((X, Y), sample_weight=weights)
    assert history == run_fit(rows, validation_data=rows)[1]


def test_columns_are_matched_by_name():
    reordered = DATAFRAME[["y", "is_new", "age", "size"]]
    model, history = run_fit(DATAFRAME, target="y", validation_data=reordered)
    assert model.feature_names_in_ == ["age", "size", "is_new"]
    assert history == run_fit((X, Y), validation_data=(X, Y))[1]
    assert_array_equal(
        to_numpy(predict(model, reordered.assign(note="x"))), to_numpy(predict(model, X))
    )
    expected = evaluate(model, F.mse_loss, (X, Y))
    assert evaluate(model, F.mse_loss, reordered, target="y") == expected
    assert evaluate(model, F.mse_loss, rows_of(reordered, target="y")) == expected
    assert run_fit(reordered, model, target="y")[1]["loss"][0] == pytest.approx(
        history["val_loss"][-1]
    )
    with pytest.raises(ValueError, match="no column 'size'"):
        predict(model, DATAFRAME.rename(columns={"size": "Size"}))
    with pytest.raises(TypeError, match="got a Series"):
        predict(model, INPUTS.iloc[0])


def test_several_targets_are_matched_by_name():
    model, _ = run_fit(DATAFRAME, nn.Linear(2, 2), F.mse_loss, target=["y", "age"])
    losses = [
        evaluate(model, F.mse_loss, DATAFRAME, target=t) for t in (["y", "age"], ["age", "y"])
    ]
    assert losses[0] == losses[1]


def test_loaded_model_warns_until_feature_names_are_set():
    model, loaded = run_fit(DATAFRAME, target="y")[0], nn.Linear(3, 1)
    loaded.load_state_dict(model.state_dict())
    with pytest.warns(UserWarning, match="feature_names_in_") as caught:
        predict(loaded, INPUTS)
    assert caught[0].filename == __file__
    loaded.feature_names_in_ = model.feature_names_in_
    assert_array_equal(
        to_numpy(predict(loaded, DATAFRAME.iloc[:, ::-1])), to_numpy(predict(model, X))
    )


def test_failed_fit_does_not_set_feature_names():
    with pytest.raises(ValueError, match="4"):
        run_fit(DATAFRAME.assign(id=range(6)), model := nn.Linear(3, 1), target="y")
    assert not hasattr(model, "feature_names_in_")


def make_column_ending_in(value, dtype=None):
    return pd.Series([1, 1, 1, 1, 1, value], DATAFRAME.index, dtype)


INVALID_DATA = {
    "'size' of the input has a missing value .* row index 5": DATAFRAME.assign(
        size=make_column_ending_in(np.nan)
    ),
    "'age' of the input has a missing": DATAFRAME.assign(age=make_column_ending_in(None, "Int64")),
    "'is_new' of the input has a missing": DATAFRAME.assign(
        is_new=make_column_ending_in(pd.NA, object)
    ),
    "'y' of the target has a missing": DATAFRAME.assign(y=make_column_ending_in(None, "Int64")),
    "'size' of the input has a value that is infinite": DATAFRAME.assign(
        size=make_column_ending_in(-np.inf)
    ),
    "'size' .* too large for float32": DATAFRAME.assign(size=make_column_ending_in(1e300)),
    "'size' of the input has non-numeric type str": DATAFRAME.assign(size=list("123456")),
    "'age' of the input has non-numeric type str": DATAFRAME.assign(
        age=make_column_ending_in("?", object)
    ),
    "'age' of the input has non-numeric type category": DATAFRAME.astype({"age": "category"}),
    "'age' of the input has non-numeric type datetime": DATAFRAME.assign(age=pd.Timestamp(0)),
    "'y' of the target has non-numeric type": DATAFRAME.assign(y="yes"),
    "column 0 of the target has non-numeric type str": (INPUTS, pd.Categorical(list("ababab"))),
    "duplicate columns 'age'": pd.concat([DATAFRAME, DATAFRAME.age], axis=1),
    "duplicate columns 'y'": pd.concat([DATAFRAME, DATAFRAME.y], axis=1),
    "no column 'y'": INPUTS,
    r"the target \(column 'y'\) has 5": (INPUTS, DATAFRAME.y[:5]),
    r"index of the target \(column 'y'\) differs": (INPUTS, DATAFRAME.y[::-1]),
    "column 1 of the input has a missing": (np.where(X == 2, np.nan, X)[:4], Y[:4]),
    "column 2 of the input has non-numeric type str": (INPUTS.assign(is_new="no").to_numpy(), Y),
}


@pytest.mark.parametrize("message", INVALID_DATA)
def test_invalid_data_error_names_the_column_before_any_update(message):
    before, invalid_data = to_numpy((model := nn.Linear(3, 1)).weight), INVALID_DATA[message]
    for data, validation_data in [(invalid_data, None), (DATAFRAME, invalid_data)]:
        target = None if isinstance(data, tuple) else "y"
        with pytest.raises((TypeError, ValueError), match=message):
            run_fit(data, model, target=target, validation_data=validation_data, batch_size=1)
    assert_array_equal(to_numpy(model.weight), before)


def test_fit_rejects_sample_weight_with_a_different_index():
    with pytest.raises(ValueError, match="index of sample_weight"):
        run_fit(DATAFRAME, target="y", sample_weight=DATAFRAME.age[::-1])


def test_nan_in_sparse_matrix_error_names_the_column():
    matrix = pytest.importorskip("scipy.sparse").csr_matrix(np.where(X == 0.25, np.nan, X))
    with pytest.raises(ValueError, match=r"column 1 of the input has a missing .* row index 2"):
        run_fit((matrix, Y))


def test_history_exports_to_dataframe_and_csv(tmp_path):
    history = History({"loss": [0.1 + 0.2, -2], "=1+1": [3, 4], " @é,\n": [5, np.nan]})
    frame = history.to_pandas()
    assert frame.index.tolist() == [1, 2] and frame.columns.tolist() == list(history)
    history.to_csv(tmp_path / "run.csv")
    read = pd.read_csv(tmp_path / "run.csv", index_col="epoch")
    assert read.columns.tolist() == ["loss", "'=1+1", "' @é,\n"]
    assert_allclose(read, frame, rtol=1e-15)


def test_class_labels_accept_each_pandas_dtype():
    def compute_history(data, **options):
        anygrad.manual_seed(1)
        return run_fit(data, nn.Linear(3, 2), F.cross_entropy, metrics="accuracy", **options)[1]

    expected = compute_history((X, DATAFRAME.y.to_numpy()))
    for dtype in (int, float, bool, object):
        for target in ("y", ["y"], DATAFRAME.columns[-1:]):
            assert compute_history(DATAFRAME.astype({"y": dtype}), target=target) == expected
    assert compute_history((INPUTS, pd.get_dummies(DATAFRAME.y)))["loss"] == pytest.approx(
        expected["loss"]
    )
    with pytest.raises(
        ValueError, match="column 'y' of the target must contain integer class labels"
    ):
        compute_history(DATAFRAME.assign(y=0.5), target="y")


def test_decimal_columns_are_converted_to_float():
    exact = DATAFRAME.assign(size=list(map(Decimal, DATAFRAME["size"])))
    assert run_fit(exact, target="y")[1] == run_fit(DATAFRAME, target="y")[1]


def test_sparsity_report_uses_column_names():
    model = run_fit(DATAFRAME, anygrad.models.DynamicFFN(1, 3, 3, 1), target="y")[0]
    report = sparsity(model)
    assert report.kept == ["age", "size", "is_new"]
    assert sparsity(model, input_layer=list(report.layers)[1]).features == [0, 1, 2]


SPARSE = DATAFRAME.astype(
    {name: pd.SparseDtype(dtype, dtype.type(0)) for name, dtype in DATAFRAME.dtypes.items()}
)


class CenteredLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x - 1)


def record_input_sparsity(model):
    sparse_flags = set()
    model.register_forward_pre_hook(lambda _, inputs: sparse_flags.add(inputs[0].is_sparse))
    return sparse_flags


def test_sparse_dataframe_stays_sparse():
    options = {"target": "y", "sample_weight": "age", "metrics": "accuracy"}
    anygrad.manual_seed(1)
    models = [nn.Sequential(anygrad.models.DynamicFFN(0, 2, 1, 1)) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    expected = run_fit(DATAFRAME, models[0], validation_data=DATAFRAME, **options)[1]
    model, history = run_fit(SPARSE, models[1], validation_data=SPARSE.iloc[:, ::-1], **options)
    for name in expected:
        assert history[name] == pytest.approx(expected[name], rel=1e-5)
    outputs, sparse_flags = to_numpy(predict(model, DATAFRAME)), record_input_sparsity(model)
    assert_allclose(to_numpy(predict(model, SPARSE.iloc[:, ::-1])), outputs, rtol=1e-5)
    reordered = rows_of(SPARSE.iloc[:, ::-1], target="y")
    assert_allclose(to_numpy(predict(model, reordered)), outputs, rtol=1e-5)
    assert sparse_flags == {True}


@pytest.mark.parametrize(
    ("frame", "make"),
    [
        (SPARSE.assign(age=DATAFRAME.age), lambda: nn.Linear(3, 1)),
        (DATAFRAME.astype(pd.SparseDtype(float, 1.0)), lambda: nn.Linear(3, 1)),
        (DATAFRAME.astype(pd.SparseDtype(float)), lambda: nn.Linear(3, 1)),
        (SPARSE, lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 1))),
        (SPARSE, lambda: CenteredLinear(3, 1)),
        (SPARSE[["age", "y"]], lambda: nn.Sequential(nn.Embedding(6, 1), nn.Flatten())),
    ],
)
def test_sparse_dataframe_falls_back_to_dense(frame, make):
    def compute_history(data):
        anygrad.manual_seed(1)
        return run_fit(data, make(), target="y")[1]

    assert compute_history(frame) == compute_history(DATAFRAME[frame.columns])


def test_nan_in_sparse_dataframe_error_names_the_column():
    for fill in (0.0, np.nan):
        with pytest.raises(ValueError, match=r"'size' of the input has a missing .* row index 5"):
            run_fit(
                SPARSE.assign(size=make_column_ending_in(np.nan, pd.SparseDtype(float, fill))),
                target="y",
            )


def test_boolean_column_names_are_not_used_as_a_mask():
    dummies = pd.get_dummies(DATAFRAME.is_new)
    model = run_fit((dummies, DATAFRAME.y), nn.Linear(2, 1))[0]
    for rows in (dummies, dummies.iloc[1:3]):
        expected = to_numpy(predict(model, rows.to_numpy(float)))
        assert_array_equal(to_numpy(predict(model, rows.iloc[:, ::-1])), expected)


def test_large_uint64_values_do_not_overflow():
    model, frame = nn.Identity(), pd.DataFrame({"hash": np.array([2**63, 1], np.uint64)})
    model.feature_names_in_ = ["hash"]
    assert to_numpy(predict(model, frame)).tolist() == [[2.0**63], [1]]


@pytest.mark.parametrize("labels", [DATAFRAME.y * 2 - 1, DATAFRAME.y + 1])
def test_binary_labels_other_than_0_and_1_warn(labels):
    with pytest.warns(UserWarning, match="targets from 0 to 1") as caught:
        run_fit((INPUTS, labels))
    assert [warning.filename for warning in caught] == [__file__]


def test_cross_entropy_rejects_a_single_output():
    for data in [(X, Y), (INPUTS, DATAFRAME.y)]:
        with pytest.raises(ValueError, match="single output is always 0"):
            run_fit(data, loss_fn=F.cross_entropy)


def test_squeezing_model_supports_a_single_row_last_batch():
    class SqueezedLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    options = {"batch_size": 5, "metrics": "accuracy", "class_weight": {0: 1, 1: 2}}
    for data in [(X, Y[:, 0]), (INPUTS, DATAFRAME.y)]:
        model, reference_model = SqueezedLinear(3, 1), nn.Linear(3, 1)
        reference_model.load_state_dict(model.state_dict())
        history, expected = (
            run_fit(data, model, **options)[1],
            run_fit((X, Y), reference_model, **options)[1],
        )
        assert history["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        outputs = to_numpy(predict(model, X, batch_size=5))
        assert_allclose(outputs, to_numpy(predict(reference_model, X))[:, 0], rtol=1e-5)


@pytest.mark.parametrize("first_layer", [nn.Identity, lambda: nn.BatchNorm1d(2)])
def test_shape_error_lists_the_columns(first_layer):
    frame = pd.DataFrame({"Unnamed: 0": [0, 1], "age": [1.0, 2], "income": [3.0, 4], "y": [0.0, 1]})
    model = nn.Sequential(first_layer(), nn.Linear(2, 1))
    message = "3 columns 'Unnamed: 0', 'age', 'income'. Drop 'Unnamed: 0'"
    with pytest.raises(ValueError, match=message):
        anygrad.fit(model, F.mse_loss, optim.SGD(model.parameters()), frame, target="y")
    with (
        pytest.warns(UserWarning, match="no column names"),
        pytest.raises(ValueError, match=message),
    ):
        anygrad.predict(model, frame.drop(columns="y"))
