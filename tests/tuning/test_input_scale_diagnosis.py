import numpy as np
import pytest

import anygrad.nn.functional as F
from anygrad import fit, nn, optim
from anygrad.tuning import diagnose, sweep

pd = pytest.importorskip("pandas")

RNG = np.random.default_rng(0)
STANDARDIZED = pd.DataFrame(RNG.normal(size=(64, 3)), columns=["age", "income", "score"])
RAW = STANDARDIZED * [10, 20_000, 1] + [40, 50_000, 0]
LABELS = STANDARDIZED.age > 0
OPTIONS = {"metrics": "accuracy", "validation_split": 0.25}


def build_model(first_layer=nn.Identity):
    model = nn.Sequential(first_layer(), nn.Linear(3, 1))
    return model, optim.SGD(model.parameters(), lr=1e-9)


def run_diagnosis(inputs, first_layer=nn.Identity, **options):
    model, optimizer = build_model(first_layer)
    loss_fn = F.binary_cross_entropy_with_logits
    history = fit(model, loss_fn, optimizer, (inputs, LABELS), **OPTIONS, **options)
    return diagnose(history, attainable_error=0)


def test_unscaled_columns_are_reported_first(tmp_path):
    result = sweep(build_model, F.binary_cross_entropy_with_logits, (RAW, LABELS), {}, **OPTIONS)
    diagnoses = [run_diagnosis(RAW, checkpoint=tmp_path / "run") for _ in range(2)]
    for diagnosis in (*diagnoses, diagnose(result.history())):
        assert diagnosis.remedies[0].startswith("standardise the input columns")
        assert "'income' (up to" in diagnosis.evidence[0] and "'age'" in diagnosis.evidence[0]
        assert "'score'" not in diagnosis.evidence[0]


def test_small_scale_array_column_is_reported_by_index():
    assert "column 1 (up to" in run_diagnosis(STANDARDIZED.to_numpy() * [1, 1e-4, 1]).evidence[0]


def test_standardized_inputs_produce_no_scale_finding():
    for diagnosis in (run_diagnosis(STANDARDIZED), run_diagnosis(RAW, lambda: nn.BatchNorm1d(3))):
        assert diagnosis.high_bias and "scale" not in repr(diagnosis)
