"""The training loop, evaluation, prediction and training history.

`data.preparation` converts any supported data to a `BatchSource`, once, and `fit` (`fit_loop`)
builds a `Trainer` on it. An `EpochRunner` passes its batches through one compiled step, which ends
in the optimizer update. A metric that `row_analysis` cannot prove to be a mean over rows uses one
of the `accumulators`. With several ranks, `BatchSharder` shards each batch, `GradientReducer`
all-reduces the gradients, and `DistributedStrategy` synchronizes the ranks between steps.
"""

from anygrad.training.data.indexed_dataset import Rows, rows_of
from anygrad.training.epoch_runner import NonFiniteLossError
from anygrad.training.fit_loop import fit
from anygrad.training.history import History
from anygrad.training.inference import evaluate, predict

__all__ = ["History", "NonFiniteLossError", "Rows", "evaluate", "fit", "predict", "rows_of"]
