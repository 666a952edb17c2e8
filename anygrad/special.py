"""Special functions, under the names of `torch.special`."""

from anygrad.ops.binary_ops import entr, xlog1py, xlogy
from anygrad.ops.elementwise import erf, exp2, expm1, log1p, logit, round, sigmoid as expit, sinc
from anygrad.ops.reductions import log_softmax, logsumexp, softmax
from anygrad.ops.special import (
    digamma,
    digamma as psi,
    erfc,
    erfcx,
    erfinv,
    lgamma as gammaln,
    log_ndtr,
    multigammaln,
    ndtr,
    ndtri,
    polygamma,
)

__all__ = [
    "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2", "expit", "expm1", "gammaln",
    "log1p", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri",
    "polygamma", "psi", "round", "sinc", "softmax", "xlog1py", "xlogy",
]  # fmt: skip
