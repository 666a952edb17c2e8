"""Optimizers with parameter groups, penalties and a max-norm constraint, and LR schedulers."""

from anygrad.optim import lr_scheduler, swa_utils
from anygrad.optim.adadelta import Adadelta
from anygrad.optim.adagrad import Adagrad
from anygrad.optim.adam import Adam, AdamW
from anygrad.optim.adamax import Adamax
from anygrad.optim.optimizer import Optimizer
from anygrad.optim.penalties import Penalties
from anygrad.optim.rmsprop import RMSprop
from anygrad.optim.sgd import SGD

__all__ = [
    "lr_scheduler", "swa_utils", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Optimizer",
    "Penalties", "RMSprop", "SGD",
]  # fmt: skip
