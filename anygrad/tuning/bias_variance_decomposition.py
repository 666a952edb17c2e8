"""Bias-variance decomposition of the validation error, estimated by resampling."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack

import numpy as np
from numpy.typing import NDArray

from anygrad import nn
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F
from anygrad.ops import as_tensor
from anygrad.training import Rows, predict
from anygrad.training.builtin_metrics import is_classification_metric
from anygrad.training.data.indexed_dataset import Data
from anygrad.training.metrics import Metric, infer_output_format, matches_any_loss
from anygrad.training.plotting import PlotOptions
from anygrad.tuning.builder import BuildFunction
from anygrad.tuning.param_grid import Grid, Options, expand_grid
from anygrad.tuning.plotting import OptionAxis, draw_option_curves
from anygrad.tuning.seeds import use_seed
from anygrad.tuning.splits import Indices, Split, validate_indices
from anygrad.tuning.study import Study
from anygrad.tuning.trial_table import TrialTable, reject_reserved_names
from anygrad.tuning.trials import Trial, TrialResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DecomposeFunction: TypeAlias = Callable[[NDArray[Any]], dict[str, NDArray[Any]]]

_CLASSIFICATION_LOSSES = (
    F.cross_entropy, nn.CrossEntropyLoss, F.nll_loss, nn.NLLLoss, F.binary_cross_entropy,
    nn.BCELoss, F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss,
    F.multi_margin_loss, nn.MultiMarginLoss,
)  # fmt: skip
_COLUMNS = {
    "squared": ("bias", "variance", "error"),
    "zero_one": ("bias", "variance", "net_variance", "error"),
}


def bias_variance(
    build: BuildFunction,
    loss_fn: Metric,
    data: Data,
    grid: Grid | None = None,
    *,
    resamples: int | Iterable[Any] = 20,
    error: Literal["squared", "zero_one"] | None = None,
    seed: int | None = None,
    **fit_options: Any,
) -> BiasVariance:
    """Decompose each configuration's validation error into bias and variance.

    Each configuration trains once per resample of the training rows, with one seed per resample.

    Args:
        build: The function that returns a new `(model, optimizer)`, as for `sweep`.
        loss_fn: The training loss.
        data: The dataset, as for `sweep`.
        grid: The configurations, as for `sweep`. By default, one with no options.
        resamples: A number of bootstrap samples or, with `validation_data`, lists of row indices.
        error: The error to decompose. Defaults to `"zero_one"` with a classification loss or
            metric, and to `"squared"` otherwise.
        seed: The seed for the split, the resamples and the trials.
        **fit_options: Arguments of `fit`, applied to every trial.

    Returns:
        A `BiasVariance` with one table row per configuration.

    Raises:
        TypeError: If `folds` or `score` is passed, or the model does not return one tensor.
        ValueError: If `error` is unknown, or there are fewer than 2 resamples.
    """
    configs = expand_grid({} if grid is None else grid)
    if error not in (None, *_COLUMNS):
        raise ValueError(f"error must be 'squared' or 'zero_one', got {error!r}")
    for name in ("folds", "score"):
        if name in fit_options:
            raise TypeError(
                f"bias_variance does not accept {name}=, because it decomposes one error on one "
                f"hold-out split; remove {name}"
            )
    study = Study(build, loss_fn, data, configs[0], seed=seed, **fit_options)
    if error is None:
        is_classification = matches_any_loss(loss_fn, _CLASSIFICATION_LOSSES) or any(
            map(is_classification_metric, study.metrics.values())
        )
        error = "zero_one" if is_classification else "squared"
    return BiasVariance(study, configs, _make_resamples(study, resamples), error)


class BiasVariance(TrialTable):
    """The result of `bias_variance`. The `bias` column includes the irreducible noise.

    For the squared error, `error = bias + variance`, where `bias` is the squared bias. `variance`
    is the unbiased estimate, so a small resample count does not inflate `bias`.

    For the 0-1 error, `bias` is the error of the majority vote, and `variance` is the rate at which
    a model disagrees with the vote. Disagreement adds error where the vote is correct and can
    remove it elsewhere. `net_variance` is the net effect: `error = bias + net_variance`.

    Attributes:
        table: One dict per configuration, with its options and the error components.
        error: The decomposed error, `"squared"` or `"zero_one"`.
    """

    def __init__(
        self, study: Study, configs: Sequence[Options], samples: Sequence[Indices], error: str
    ) -> None:
        reject_reserved_names(configs[0], _COLUMNS[error])
        self.error = error
        validation_indices = study.splits[0].validation
        validation = study.validation_rows.take(validation_indices)
        with use_seed(study.seed):
            targets = validation.targets()
        if error == "squared":
            observe = partial(_predict_values, targets)
            decompose: _DecomposeFunction = partial(_decompose_squared_error, targets)
        else:
            observe = partial(_predict_classes, study.loss_fn, targets)
            decompose = _decompose_zero_one_error

        def compute_columns(trials: list[TrialResult]) -> dict[str, float]:
            components = decompose(np.array([result.observed for result in trials]))
            return {
                name: float(np.average(component.mean(1), weights=validation.weights()))
                for name, component in components.items()
            }

        trials = [
            [
                Trial(options, Split(indices, validation_indices), i, observe)
                for i, indices in enumerate(samples)
            ]
            for options in configs
        ]
        super().__init__(study, configs, trials)
        self._build_table(_COLUMNS[error], compute_columns)
        self.trials = [
            [replace(result, observed=None) for result in group] for group in self.trials
        ]

    def plot(self, *, over: str | None = None, **options: Unpack[PlotOptions]) -> Axes:
        """Plot the error and its components against one option.

        Args:
            over: The option on the x-axis. Defaults to the first one that varies.
            **options: `log`, `title`, `path` and `ax`, as for `History.plot`.

        Returns:
            The matplotlib axes.

        Raises:
            ValueError: If there are no options, or `over` is not one of them.
        """
        axis, curves = OptionAxis(self._configs, over), {}
        for name in _COLUMNS[self.error]:
            label = f"{self._bias_label} and noise" if name == "bias" else name.replace("_", " ")
            curves[label] = [row[name] for row in self.table]
        curve_groups = {label: (group, curves) for label, group in axis.groups.items()}
        return draw_option_curves(axis, curve_groups, self._error_label, **options)

    @property
    def _bias_label(self) -> str:
        return "squared bias" if self.error == "squared" else "bias"

    @property
    def _error_label(self) -> str:
        return "squared error" if self.error == "squared" else "0-1 error"

    def __repr__(self) -> str:
        row_count = len(self._study.splits[0].validation)
        return (
            f"The {self._error_label} on {row_count:,} rows, over {len(self.trials[0])} resamples; "
            f"the {self._bias_label} includes the noise\n{self._format_table()}"
        )


def _make_resamples(study: Study, resamples: int | Iterable[Any]) -> list[Indices]:
    training = study.splits[0].training
    samples = []
    if isinstance(resamples, Integral):
        samples = [study.rng.choice(training, len(training)) for _ in range(int(resamples))]
    elif isinstance(resamples, Iterable):
        if study.validation_rows is study.rows:
            raise ValueError(
                "resamples given as index lists need validation_data, which is None; "
                "pass validation_data, or an integer as resamples"
            )
        samples = [
            validate_indices(indices, len(training), "each resample") for indices in resamples
        ]
    if len(samples) < 2:
        raise ValueError(
            f"resamples must be an integer of at least 2, or at least 2 index lists, "
            f"got {resamples!r:.80}"
        )
    return samples


def _predict_tensor(model: nn.Module, rows: Rows) -> Tensor:
    output = predict(model, rows)
    if not isinstance(output, Tensor):
        raise TypeError(
            f"bias_variance requires a model that returns one Tensor, got {type(output).__name__}"
        )
    return output


def _predict_values(targets: NDArray[Any], model: nn.Module, rows: Rows) -> list[Any]:
    output = _predict_tensor(model, rows).double().numpy(force=True)
    if output.squeeze().shape != targets.squeeze().shape:
        raise ShapeError(
            f"error='squared' requires an output for each target, got output shape {output.shape} "
            f"and target shape {targets.shape}; for a classifier, pass error='zero_one'"
        )
    return output.reshape(len(output), -1).tolist()


def _predict_classes(
    loss_fn: Metric, targets: NDArray[Any], model: nn.Module, rows: Rows
) -> list[Any]:
    """Return the predicted and the true classes, decoded as by the accuracy metric."""
    output = _predict_tensor(model, rows)
    target = as_tensor(targets, device=output.backend)
    output_format = replace(infer_output_format(loss_fn, (output, target)), ignore_index=None)
    predicted, actual, *_ = output_format.decode_predictions("the 0-1 error", output, target)
    return [classes.reshape(len(output), -1).long().tolist() for classes in (predicted, actual)]


def _decompose_squared_error(
    targets: NDArray[Any], estimates: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    error = ((estimates - targets.reshape(estimates.shape[1:])) ** 2).mean(0)
    variance = estimates.var(0, ddof=1)
    return {"bias": error - variance, "variance": variance, "error": error}


def _decompose_zero_one_error(classes: NDArray[Any]) -> dict[str, NDArray[Any]]:
    predicted, labels = classes[:, 0], classes[0, 1]
    vote_fractions = np.array([(predicted == prediction).mean(0) for prediction in predicted])
    is_modal, is_misclassified = vote_fractions == vote_fractions.max(0), predicted != labels
    # On a tied vote, the bias is averaged over the modal classes.
    bias = (is_modal & is_misclassified).sum(0) / is_modal.sum(0)
    error = is_misclassified.mean(0)
    return {
        "bias": bias,
        "variance": 1 - vote_fractions.max(0),
        "net_variance": error - bias,
        "error": error,
    }
