"""Automatic differentiation, under the names of `torch.autograd`."""

from anygrad.autograd.function import Function
from anygrad.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck
from anygrad.autograd.variable import Variable
from anygrad.core.anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from anygrad.core.grad_mode import enable_grad, no_grad, set_grad_enabled
from anygrad.ops.autograd import backward, grad

__all__ = [
    "backward", "grad", "Function", "no_grad", "enable_grad", "set_grad_enabled",
    "detect_anomaly", "set_detect_anomaly", "is_anomaly_enabled",
    "gradcheck", "gradgradcheck", "GradcheckError", "Variable",
]  # fmt: skip
