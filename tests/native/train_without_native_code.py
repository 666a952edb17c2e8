"""Trains through every native code entry point, and prints the weights and warnings as JSON."""

import ctypes
import json
import sys
import warnings

import anygrad
import anygrad.nn.functional as F
from anygrad import nn

PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1


def deny_executable_memory():
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(
        PR_SET_MDWE, *map(ctypes.c_ulong, (PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0))
    ):
        sys.exit("PR_SET_MDWE is unsupported")


def train_model(model, inputs, is_compiled):
    optimizer = anygrad.optim.Adam(model.parameters(), lr=0.01)

    @anygrad.compile(fullgraph=True, disable=not is_compiled)
    def train_step(batch):
        optimizer.zero_grad()
        F.softplus(model(batch)).mean().backward()
        optimizer.step()

    for _ in range(8):
        train_step(inputs.to_sparse() if inputs.ndim == 2 else inputs.clone())
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


failure = sys.argv[1]
if failure == "late denial":
    train_model(nn.Linear(3, 1), anygrad.ones(2, 3), is_compiled=True)
if failure.endswith("denial"):
    deny_executable_memory()
elif failure == "import":
    sys.modules["llvmlite"] = None
anygrad.manual_seed(0)
weights = []
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for is_compiled in (False, True):
        weights += train_model(nn.Conv2d(2, 2, 3), anygrad.randn(4, 2, 6, 6), is_compiled)
        weights += train_model(nn.Linear(6, 2), anygrad.randn(4, 6).relu(), is_compiled)
    weights += F.relu(anygrad.randn(2**17))[:4].tolist()
    model, data = nn.Linear(3, 1), (anygrad.randn(32, 3), anygrad.randn(32, 1))
    optimizer = anygrad.optim.SGD(model.parameters(), lr=0.1)
    anygrad.fit(model, F.mse_loss, optimizer, data, epochs=2, batch_size=4)
    weights += model.weight.flatten().tolist()
print(json.dumps({"weights": weights, "warnings": [str(warning.message) for warning in caught]}))
