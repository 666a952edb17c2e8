"""`evaluate` and `predict`: one pass that modifies no state and runs no collective."""

from __future__ import annotations

from typing import Any

from anygrad.core.grad_mode import no_grad
from anygrad.core.rank_state import rank_state
from anygrad.core.tensor import Tensor
from anygrad.nn import Module
from anygrad.training.class_weights import ClassWeight, ClassWeights
from anygrad.training.data.column_names import list_columns_on_shape_error
from anygrad.training.data.preparation import Data, prepare_data
from anygrad.training.distributed_config import unwrap_model
from anygrad.training.epoch_runner import EpochRunner
from anygrad.training.flattened_outputs import PROBE_ROW_COUNT
from anygrad.training.interrupts import InterruptHandler
from anygrad.training.metrics import Metric, Metrics, resolve_metrics
from anygrad.training.modes import find_root_modules, use_eval_mode
from anygrad.training.output_concatenation import concatenate_outputs, count_batch_rows


def evaluate(
    model: Module,
    loss_fn: Metric,
    data: Data,
    *,
    batch_size: int | None = None,
    target: Any = None,
    sample_weight: Any = None,
    class_weight: ClassWeight | None = None,
    metrics: Metrics = (),
) -> dict[str, float]:
    """Compute the loss and the metrics over all of `data`, under `eval()` and `no_grad()`.

    Args:
        model: The module to evaluate.
        loss_fn: A function of `(output, target)` that returns a scalar tensor.
        data: As in `fit`.
        batch_size: Rows per batch. Defaults to 256, or to the DataLoader's.
        target: The name of the DataFrame's target column, or a list of names.
        sample_weight: A weight for each row, or the name of a DataFrame column.
        class_weight: `"balanced"`, `{label: weight}` or a list. Applies to the loss only.
        metrics: As in `fit`.

    Returns:
        The value of `"loss"` and of each metric, by name.

    Raises:
        TypeError: If an argument or an example has an unsupported type.
        ValueError: If the data is invalid or empty, or a value cannot be computed over all rows.
    """
    source = prepare_data(
        unwrap_model(model),
        data,
        "evaluate",
        world_size=rank_state["world_size"],
        batch_size=batch_size,
        target=target,
        sample_weight=sample_weight,
    ).source
    named_metrics = resolve_metrics(metrics, loss_fn)
    class_weights = (
        None if class_weight is None else ClassWeights(class_weight, source, source.device)
    )
    runner = EpochRunner(model, loss_fn, named_metrics, source, class_weights)
    with use_eval_mode(find_root_modules(model, [loss_fn, *named_metrics.values()])), no_grad():
        return runner.run_epoch(iter(source.loader), InterruptHandler())


def predict(model: Module, data: Data, *, batch_size: int | None = None) -> Tensor:
    """Compute the model's output for every row, in order, under `eval()` and `no_grad()`.

    Args:
        model: The module to run.
        data: An array, a sparse matrix, a DataFrame or a tuple of such inputs; or a dataset or
            DataLoader, in which the last of an example's several items is the target, and is
            ignored. DataFrame columns are matched by name to those used in `fit`.
        batch_size: Rows per batch. Defaults to 256, or to the DataLoader's.

    Returns:
        The model's output structure, with each tensor concatenated along its row axis.

    Raises:
        TypeError: If `data` has an unsupported type, or Python scalars in the output differ between
            batches.
        ValueError: If `data` is invalid or empty, or is a DataLoader that shuffles.
        ShapeError: If the row axis or row order of an output tensor cannot be determined.
    """
    source = prepare_data(
        unwrap_model(model),
        data,
        "predict",
        world_size=rank_state["world_size"],
        batch_size=batch_size,
    ).source
    forward = list_columns_on_shape_error(model, source.input_names)
    outputs, row_counts, probe_inputs, total_row_count = [], [], {}, 0
    with use_eval_mode([model]), no_grad():
        for index, batch in enumerate(source.loader):
            items = batch if isinstance(batch, list | tuple) else [batch]
            inputs = source.select_inputs(items)
            if total_row_count < PROBE_ROW_COUNT:
                probe_inputs[index] = inputs
            outputs.append(forward(*inputs))
            row_counts.append(count_batch_rows(items))
            total_row_count += row_counts[-1]
        if not outputs:
            raise ValueError("data yielded no batch; predict requires at least one row")
        probe_inputs[len(outputs) - 1] = inputs
        return concatenate_outputs(model, probe_inputs, outputs, row_counts)
