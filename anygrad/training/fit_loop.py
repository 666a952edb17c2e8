"""`fit`: validates its arguments, builds a `Trainer` and runs the epochs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import closing
from typing import Any, Literal

from anygrad.core.grad_mode import enable_grad
from anygrad.nn import Module
from anygrad.optim import Optimizer
from anygrad.optim.lr_scheduler import LRScheduler
from anygrad.training.checkpoint import Checkpoint
from anygrad.training.class_weights import ClassWeight, ClassWeights
from anygrad.training.data.preparation import Data, prepare_data
from anygrad.training.data.sharding import broadcast_rng_state
from anygrad.training.distributed_config import DistributedConfig, disable_ddp_sync, unwrap_model
from anygrad.training.early_stopping import EarlyStopping, Monitor
from anygrad.training.ema import WeightEma
from anygrad.training.epoch_runner import EpochRunner, NonFiniteLossError
from anygrad.training.gradient_reducer import GradientReducer
from anygrad.training.history import History
from anygrad.training.interrupts import InterruptHandler
from anygrad.training.lr_schedule import LRSchedule
from anygrad.training.metrics import Metric, Metrics, resolve_metrics
from anygrad.training.model_state import ModelState
from anygrad.training.modes import TrainingModes, find_root_modules
from anygrad.training.optimizer_step import check_optimizer, make_update_function
from anygrad.training.progress import ProgressBar
from anygrad.training.strategy import DistributedStrategy, SingleProcessStrategy
from anygrad.training.trainer import Callback, Trainer, validate_callbacks
from anygrad.utils.data.sampler import validate_positive_int


def fit(
    model: Module,
    loss_fn: Metric,
    optimizer: Optimizer,
    data: Data,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    validation_data: Data = None,
    validation_split: float | None = None,
    target: Any = None,
    sample_weight: Any = None,
    class_weight: ClassWeight | None = None,
    metrics: Metrics = (),
    scheduler: LRScheduler | None = None,
    scheduler_interval: Literal["batch", "epoch"] | None = None,
    clip_norm: float | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    patience: int | None = None,
    monitor: str | None = None,
    mode: Literal["min", "max"] | None = None,
    ema: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    shuffle: bool | None = None,
    progress: bool | None = None,
) -> History:
    """Train `model` to minimize `loss_fn(model(*inputs), target)`.

    Ctrl-C stops training after the current step, and returns the completed epochs. In a distributed
    job, every rank calls `fit` with the same data, and trains on its shard of each batch.

    Args:
        model: The module to train, optionally in a `DistributedDataParallel`.
        loss_fn: A function of `(output, target)` that returns a scalar tensor.
        optimizer: The optimizer of the model's parameters.
        data: An `(inputs, targets)` pair of arrays, tensors, sparse matrices or DataFrames; a
            DataFrame with `target`; a dataset; or a DataLoader.
        epochs: The total number of epochs, including those in `checkpoint`.
        batch_size: Rows per batch. Defaults to 32, or to the DataLoader's.
        validation_data: Like `data`; evaluated after each epoch.
        validation_split: The fraction of `data` to hold out instead. The split is deterministic.
        target: The name of the DataFrame's target column, or a list of names.
        sample_weight: A weight for each row, or the name of a DataFrame column.
        class_weight: `"balanced"`, `{label: weight}` or a list. Applies to the loss only.
        metrics: Functions of `(output, target)`, or `"accuracy"`, `"f1"`, `"precision"`,
            `"recall"`, `"auc"`, `"rmse"`, `"mae"` or `"r2"`; a dict names them. Each is computed
            over all rows of the epoch.
        scheduler: Stepped after each epoch; `OneCycleLR` after each batch, and `ReduceLROnPlateau`
            with the monitored value.
        scheduler_interval: `"batch"` or `"epoch"`, to override when `scheduler` is stepped.
        clip_norm: The maximum global norm of the gradients.
        callbacks: Called with the history after each epoch. Returning True stops training.
        patience: Stop after this many epochs without improvement, and restore the best weights.
        monitor: The history entry that selects the best epoch; `"val_loss"` by default. Without
            `patience`, all epochs run and the best weights are still restored.
        mode: `"min"` or `"max"`: the direction of a custom monitored metric.
        ema: The decay of an exponential moving average of the weights. The average is used for
            validation, and is left in the model.
        checkpoint: A file that is saved after each epoch, and resumed from if it exists.
        shuffle: Whether to shuffle each epoch. By default, map-style data is shuffled.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        The loss and the metrics of each epoch.

    Raises:
        TypeError: If an argument or an example has an unsupported type.
        ValueError: If an option or the data is invalid, or options conflict.
        NonFiniteLossError: If the loss, a weight, a buffer or optimizer state becomes non-finite.
        CheckpointError: If `checkpoint` is corrupt, or belongs to a different run.
        DistError: If the ranks have different models, data or options.
    """
    epochs = validate_positive_int("epochs", epochs)
    distributed_config = DistributedConfig.from_model(model)
    wrapped_model, model = model, unwrap_model(model)
    coordinator = distributed_config.coordinator if distributed_config else None
    prepared = prepare_data(
        model,
        data,
        "fit",
        world_size=1 if coordinator is None else coordinator.world_size,
        batch_size=batch_size,
        shuffle=shuffle,
        target=target,
        sample_weight=sample_weight,
        validation_data=validation_data,
        validation_split=validation_split,
    )
    source, validation_source = prepared.source, prepared.validation_source
    has_validation = validation_source is not None
    check_optimizer(optimizer, model)
    named_metrics = resolve_metrics(metrics, loss_fn)
    if coordinator is not None:
        broadcast_rng_state(coordinator, source.loader)  # Class weights may read a random sampler.
    class_weights = (
        None if class_weight is None else ClassWeights(class_weight, source, source.device)
    )

    if patience is not None and monitor is None and not has_validation:
        raise ValueError(
            f"patience={patience!r} monitors 'val_loss', but there is no validation data; pass "
            "validation_split or validation_data, or monitor='loss'"
        )
    if scheduler is None and scheduler_interval is not None:
        raise ValueError(
            f"scheduler_interval={scheduler_interval!r} requires a scheduler, but scheduler is "
            "None; pass one, or remove scheduler_interval"
        )
    restores_best_weights = patience is not None or monitor is not None
    if mode is not None and not restores_best_weights:
        raise ValueError(
            f"mode={mode!r} requires monitor or patience, but both are None; pass "
            "monitor='val_loss', or remove mode"
        )
    resolved_monitor = Monitor.from_options(monitor, mode, named_metrics, has_validation)
    model_state = ModelState(model, optimizer)
    early_stopping = (
        EarlyStopping(model_state, resolved_monitor, patience) if restores_best_weights else None
    )
    weight_ema = None if ema is None else WeightEma(model_state, ema)
    schedule = None
    if scheduler is not None:
        schedule = LRSchedule(scheduler, scheduler_interval, optimizer, resolved_monitor)
    update = make_update_function(optimizer, clip_norm, weight_ema, schedule)

    gradient_reducer = (
        GradientReducer(distributed_config.coordinator, optimizer, distributed_config.bucket_bytes)
        if distributed_config
        else None
    )
    training_runner = EpochRunner(
        wrapped_model,
        loss_fn,
        named_metrics,
        source,
        class_weights,
        update,
        coordinator,
        gradient_reducer,
    )
    validation_runner = None
    if validation_source is not None:
        validation_runner = EpochRunner(
            wrapped_model,
            loss_fn,
            named_metrics,
            validation_source,
            class_weights,
            coordinator=coordinator,
        )
    callback_list = validate_callbacks(callbacks)
    modes = TrainingModes(find_root_modules(model, [loss_fn, *named_metrics.values()]))
    trainer = Trainer(
        model,
        optimizer,
        prepared.columns,
        training_runner,
        validation_runner,
        schedule,
        weight_ema,
        early_stopping,
        callback_list,
        modes,
    )

    # The keys are stored in checkpoints, and must not change.
    settings = {
        "loss": loss_fn,
        "list of metrics": named_metrics,
        "class_weight": class_weights and class_weights.weights_by_label,
        "clip_norm": clip_norm,
        "patience": patience,
        "monitor": early_stopping and [resolved_monitor.name, resolved_monitor.mode],
        "ema": ema,
    }
    if coordinator is not None and coordinator.rank:
        checkpoint, progress = None, False
    checkpoint_file = None if checkpoint is None else Checkpoint(checkpoint, trainer, settings)
    strategy = (
        SingleProcessStrategy(checkpoint_file)
        if distributed_config is None
        else DistributedStrategy(checkpoint_file, trainer, distributed_config, settings)
    )
    interrupts = InterruptHandler(interrupts_loader=coordinator is None)
    with interrupts, modes.use_training_mode(), disable_ddp_sync(wrapped_model), enable_grad():
        return _run_epochs(trainer, epochs, strategy, interrupts, progress)


def _run_epochs(
    trainer: Trainer,
    epochs: int,
    strategy: SingleProcessStrategy,
    interrupts: InterruptHandler,
    progress: bool | None,
) -> History:
    strategy.on_fit_start(epochs)
    steps_per_epoch, completed_epochs = (
        trainer.training_runner.batch_source.batch_count,
        trainer.history.epochs,
    )
    if trainer.schedule is not None and not trainer.has_stopped:
        trainer.schedule.check_remaining_steps(epochs - completed_epochs, steps_per_epoch)
    try:
        with closing(ProgressBar(epochs, completed_epochs, steps_per_epoch, progress)) as bar:
            for _ in range(completed_epochs, epochs):
                if trainer.has_stopped or interrupts.is_pending:
                    break
                trainer.run_epoch(bar, interrupts, strategy)
                strategy.on_epoch_end()
        if interrupts.is_pending:
            raise KeyboardInterrupt
        strategy.on_fit_end()
    except BaseException as error:
        is_interrupt = isinstance(error, KeyboardInterrupt) and not interrupts.is_forced
        is_collective = is_interrupt or isinstance(error, NonFiniteLossError)
        if is_collective:
            strategy.on_abort(error)
        rollback_error = trainer.roll_back_if_corrupt(
            strategy.all_reduce_flag if is_collective else bool
        )
        trainer.history.interrupted = is_interrupt
        if is_collective:
            trainer.load_final_weights()
        if is_interrupt and rollback_error is None:
            return trainer.history
        if is_collective and rollback_error is not None:
            raise rollback_error from None
        if rollback_error is not None:
            error.add_note(str(rollback_error))
        raise
    trainer.load_final_weights()
    return trainer.history
