"""Hyperparameter search and generalization diagnostics.

A `Study` holds the state that trials share, and `trials` runs them. `grid_search`,
`learning_curves` and `bias_variance_decomposition` each build a `TrialTable` from the results.
`diagnosis` needs only a training history.
"""

from anygrad.tuning.bias_variance_decomposition import BiasVariance, bias_variance
from anygrad.tuning.diagnosis import Diagnosis, diagnose
from anygrad.tuning.grid_search import Sweep, sweep
from anygrad.tuning.learning_curves import LearningCurve, learning_curve
from anygrad.tuning.trial_table import TrialWarning

__all__ = [
    "BiasVariance", "Diagnosis", "LearningCurve", "Sweep", "TrialWarning",
    "bias_variance", "diagnose", "learning_curve", "sweep",
]  # fmt: skip
