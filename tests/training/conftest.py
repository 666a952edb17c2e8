from functools import partial

import pytest

import anygrad
from anygrad.training import epoch_runner


@pytest.fixture(autouse=True)
def require_fullgraph_compile(monkeypatch):
    monkeypatch.setattr(epoch_runner, "compile", partial(anygrad.compile, fullgraph=True))


@pytest.fixture(params=["compiled", "eager"])
def execution_mode(request, monkeypatch):
    if request.param == "eager":
        monkeypatch.setenv("ANYGRAD_COMPILE", "0")
