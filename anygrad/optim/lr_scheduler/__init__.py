"""Learning-rate schedulers. Changing the learning rate never recompiles a step."""

from anygrad.optim.lr_scheduler.base import LRScheduler
from anygrad.optim.lr_scheduler.combined import ChainedScheduler, SequentialLR
from anygrad.optim.lr_scheduler.cycles import CosineAnnealingWarmRestarts, OneCycleLR
from anygrad.optim.lr_scheduler.functions import LambdaLR, MultiplicativeLR
from anygrad.optim.lr_scheduler.plateau import ReduceLROnPlateau
from anygrad.optim.lr_scheduler.relative import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)

_LRScheduler = LRScheduler  # PyTorch's legacy name, which many scripts subclass.

__all__ = [
    "LRScheduler", "ChainedScheduler", "SequentialLR", "CosineAnnealingWarmRestarts", "OneCycleLR",
    "LambdaLR", "MultiplicativeLR", "ReduceLROnPlateau", "ConstantLR", "CosineAnnealingLR",
    "ExponentialLR", "LinearLR", "MultiStepLR", "PolynomialLR", "StepLR",
]  # fmt: skip
