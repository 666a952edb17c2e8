"""PyTorch's import paths under `nn.modules` and `distributions`."""

import importlib
import operator

import pytest

import anygrad

NAMES_BY_PATH = {
    "nn.modules": ["Module"],
    "nn.modules.module": ["Module"],
    "nn.modules.activation": ["ReLU", "Softmax"],
    "nn.modules.batchnorm": ["_BatchNorm", "BatchNorm2d", "LayerNorm"],
    "nn.modules.container": ["Sequential", "ParameterDict"],
    "nn.modules.conv": ["_ConvNd", "Conv2d", "Fold"],
    "nn.modules.dropout": ["Dropout", "AlphaDropout"],
    "nn.modules.instancenorm": ["_InstanceNorm", "InstanceNorm2d"],
    "nn.modules.loss": ["_Loss", "_WeightedLoss", "MSELoss", "PairwiseDistance"],
    "nn.modules.normalization": ["LayerNorm", "BatchNorm1d"],
    "nn.modules.utils": ["_ntuple", "_single", "_pair", "_triple"],
    "distributions": ["Normal", "Categorical", "kl_divergence"],
    "distributions.normal": ["Normal"],
    "distributions.categorical": ["Categorical"],
    "distributions.kl": ["kl_divergence"],
}


@pytest.mark.parametrize(("path", "names"), NAMES_BY_PATH.items(), ids=NAMES_BY_PATH)
def test_pytorch_path_resolves_by_attribute_and_by_import(path, names):
    module = operator.attrgetter(path)(anygrad)
    assert module is importlib.import_module(f"anygrad.{path}")
    assert [name for name in names if not hasattr(module, name)] == []
