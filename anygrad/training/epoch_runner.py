"""Runs the batches of one epoch through one compiled step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import GeneratorType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anygrad.backend import dtypes
from anygrad.compiler import compile
from anygrad.core import pytree
from anygrad.core.errors import ShapeError
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.distributed import all_reduce
from anygrad.distributed.coordinator import GroupCoordinator
from anygrad.nn import Module
from anygrad.ops import arange, as_tensor, zeros
from anygrad.ops.indexing import check_condition
from anygrad.ops.random import use_rank_local_rng
from anygrad.training.accumulators import OutputAccumulator, SummaryAccumulator
from anygrad.training.builtin_metrics import MeanMetric, SummaryMetric
from anygrad.training.class_weights import ClassWeights
from anygrad.training.data.column_names import list_columns_on_shape_error
from anygrad.training.data.loaders import BatchSource, split_batch
from anygrad.training.data.sharding import BatchSharder
from anygrad.training.data.targets import (
    convert_pandas_target,
    require_multiple_classes,
    restore_row_axis,
    warn_if_broadcast,
    warn_unless_binary,
)
from anygrad.training.gradient_reducer import GradientReducer
from anygrad.training.history import History
from anygrad.training.input_scales import InputScales, measure_input_scales
from anygrad.training.interrupts import InterruptHandler
from anygrad.training.metrics import Metric, MetricSpec, NamedMetrics
from anygrad.training.modes import use_eval_mode
from anygrad.training.references import find_referenced
from anygrad.training.rollback import StepSnapshot
from anygrad.training.row_batches import RowBatch, find_row_axes
from anygrad.training.sample_weights import (
    apply_sample_weights,
    compute_sum_and_weight,
    copy_buffers,
    warn_unless_shardable,
)

UpdateFunction: TypeAlias = Callable[[Tensor, Callable[[], None] | None], None]
"""Takes the loss, and an optional hook to call between `backward` and the optimizer step."""


class NonFiniteLossError(FloatingPointError):
    """Raised by `fit` if the loss, the gradient norm or the training state is infinite or NaN.

    Attributes:
        history: The completed epochs.
    """

    history: History


class EpochState(NamedTuple):
    """One rank's totals and accumulator states, for a sequence of batches."""

    totals: list[float]
    accumulated: dict[str, Any]


class EpochRunner:
    """Computes the loss and metrics of a `BatchSource`, and trains on it if `update` is given.

    The step adds each mean over rows to a vector of totals on the device, so no batch synchronizes
    with a GPU. Its layout is: the sum of each value, the denominator of each value, the total loss
    weight, and the row count. A denominator is the total sample weight, unless the function ignores
    or weights labels. For any other metric, the step returns the input of its accumulator.

    With `gradient_reducer`, each rank trains on its shard of each batch. With only `coordinator`,
    the ranks evaluate whole batches round-robin. In both cases every rank gets the global values.
    """

    def __init__(
        self,
        model: Module,
        loss_fn: Metric,
        metrics: NamedMetrics,
        source: BatchSource,
        class_weights: ClassWeights | None = None,
        update: UpdateFunction | None = None,
        coordinator: GroupCoordinator | None = None,
        gradient_reducer: GradientReducer | None = None,
        compiles: bool = True,
    ) -> None:
        self._model, self.batch_source = model, source
        self._coordinator, self._gradient_reducer = coordinator, gradient_reducer
        self.loss_fn = loss_fn
        self._sharder = BatchSharder(coordinator, source.loader) if coordinator else None
        self._is_training, self._has_class_weights = update is not None, class_weights is not None
        loss_spec = MetricSpec("loss", loss_fn, loss_fn)
        metric_specs = [MetricSpec(name, metric, loss_fn) for name, metric in metrics.items()]
        self._metric_specs, device = [loss_spec, *metric_specs], source.device
        # In float32, a long epoch's total would lose small terms to rounding.
        self._totals = totals = zeros(
            2 * len(metric_specs) + 4, dtype=dtypes.float64, device=device
        )
        self._zero_totals = totals.clone()  # Copying this is faster than `zero_`.
        self._accumulators: dict[str, Any] = {}
        self._is_first_batch = True
        self._requires_analysis = any(spec.requires_analysis for spec in self._metric_specs) or (
            gradient_reducer is not None and not loss_spec.is_built_in
        )
        self.input_scales: InputScales | None = None
        self._buffer_getters: list[partial[Tensor | None]] = []
        self._output_ndims: list[int] = []
        buffer_getters, output_ndims = self._buffer_getters, self._output_ndims
        has_weights, target_names = source.is_weighted, source.target_names
        if update is not None:
            warn_unless_binary(loss_fn, source)
        scale = None
        if (has_weights or class_weights) and update and not loss_spec.has_sum_reduction:
            scale = as_tensor(
                1 / _compute_mean_weight(source, class_weights), dtypes.float64, device
            )

        def call_with_local_rng(*inputs: Any) -> Any:
            with use_rank_local_rng():
                return model(*inputs)

        forward = list_columns_on_shape_error(
            model if coordinator is None else call_with_local_rng, source.input_names
        )

        def run_batch(batch: Any, contributes: bool, analyze: Any) -> dict[str, Any] | None:
            inputs, target = split_batch(batch, has_weights)
            output, row_count = forward(*inputs), len(target)
            if row_count == 1:
                output = restore_row_axis(output, target, loss_spec, output_ndims)
            require_multiple_classes(output, loss_spec)
            if target_names and isinstance(output, Tensor):
                target = convert_pandas_target(output, target, target_names, loss_spec)
            weights = loss_weights = batch[-1].to(totals.backend) if has_weights else None
            if class_weights is not None:
                loss_weights = class_weights(target) * (1.0 if weights is None else weights)
            initial_buffers = [] if loss_weights is None else copy_buffers(loss_spec)
            loss = _require_scalar_loss(loss_fn(output, target))
            if not loss_spec.is_built_in:
                warn_if_broadcast(loss, output, target)
            if analyze is not None:
                analyze(output, target)
            if loss_weights is not None:
                is_scaled = scale is not None and not loss_spec.has_sum_reduction
                loss_weights = loss_weights * scale if is_scaled else loss_weights
                loss = apply_sample_weights(
                    loss_spec, output, target, loss, loss_weights, initial_buffers
                )
            if update is not None and gradient_reducer is None:
                _require_finite(loss)
            with no_grad():  # Before the update, so that a failing metric changes no weight.
                sums_and_denominators: list[Any] = [
                    compute_sum_and_weight(loss_spec, output, target, loss, loss_weights)
                ]
                results: dict[str, Any] = {}
                if loss_spec.requires_outputs:
                    results["loss"] = output, target, loss_weights
                sums_and_denominators += [
                    _compute_batch_metric(metric_spec, output, target, weights, results)
                    for metric_spec in metric_specs
                ]
                sums, denominators = zip(*sums_and_denominators, strict=True)
                total_weight = None if loss_weights is None else loss_weights.sum()
                row_counts = totals.new_full(totals.shape, row_count)
                batch_totals = _pack_scalars([*sums, *denominators, total_weight, None], row_counts)
                if gradient_reducer is None:
                    totals.add_(batch_totals)

            def reduce_gradients() -> None:
                assert gradient_reducer is not None
                with no_grad():
                    global_totals = gradient_reducer(
                        batch_totals, contributes, loss_spec.has_sum_reduction
                    )
                    _require_finite(global_totals[0])
                    totals.add_(global_totals)

            if update is not None:
                update(loss, None if gradient_reducer is None else reduce_gradients)
            return results if results and contributes else None

        def run_step(
            batch: Any, contributes: bool = True, analyze: Any = None
        ) -> dict[str, Any] | None:
            snapshot = StepSnapshot(buffer_getters)
            try:
                return run_batch(batch, contributes, analyze)
            except BaseException:
                snapshot.restore_buffers()
                raise

        self._eager_step = run_step
        self._step: Callable[..., Any] = compile(run_step) if compiles else run_step

    def set_restored_buffers(self, buffers: Iterable[tuple[Module, str, Tensor]]) -> None:
        """Make a failed step restore `buffers`, which `list_buffers` has returned."""
        # The compiled step guards the identity of each getter, so the existing ones are reused.
        getters = {(id(x.args[0]), x.args[1]): x for x in self._buffer_getters}
        self._buffer_getters[:] = [
            getters.get((id(module), name)) or partial(getattr, module, name)
            for module, name, _ in buffers
        ]

    def iter_batches(self) -> Iterator[Any]:
        """Return this rank's batches of one epoch, for `run_epoch`."""
        if self._sharder is None:
            return iter(self.batch_source.loader)
        if self._gradient_reducer is None:
            return self._sharder.iter_round_robin()
        self._gradient_reducer.sync_parameter_layouts()
        return self._sharder.iter_shards()

    def run_epoch(self, batches: Iterator[Any], interrupts: InterruptHandler) -> dict[str, float]:
        """Return the loss and metrics over `batches`. A pending interrupt raises between steps."""
        state, coordinator = self.accumulate_batches(batches, interrupts), self._coordinator
        values = self._compute_means(state.totals)
        if coordinator is None:
            return values | self._compute_accumulated_metrics([state.accumulated])
        if any(
            x.requires_analysis or isinstance(x.builtin, SummaryMetric) for x in self._metric_specs
        ):
            # Only rank 0 is guaranteed a batch, and therefore accumulators.
            call = "compute the epoch metrics"
            states = coordinator.all_gather_object(state.accumulated, call)
            values |= coordinator.run_on_rank_zero(
                lambda: self._compute_accumulated_metrics(states), call
            )
        return values

    def accumulate_batches(
        self, batches: Iterator[Any], interrupts: InterruptHandler
    ) -> EpochState:
        step, is_sharded = self._step, self._gradient_reducer is not None
        self._totals.copy_(self._zero_totals)
        accumulators = self._accumulators = {}
        try:
            for index, batch in enumerate(batches):
                if self._is_first_batch:
                    results = self._run_first_step(*(batch if is_sharded else (batch,)))
                else:
                    results = step(*batch) if is_sharded else step(batch)
                if results is not None:
                    accumulators = self._accumulators = accumulators or self._make_accumulators()
                    for name, result in results.items():
                        accumulators[name].add_batch(result, index)
                if interrupts.is_pending:
                    raise KeyboardInterrupt
        finally:
            # Otherwise an exception's traceback would keep the loader's thread alive.
            if isinstance(batches, GeneratorType):
                batches.close()
        if self._coordinator is not None and self._gradient_reducer is None:
            all_reduce(self._totals, group=self._coordinator.group)
        totals, is_distributed = self._totals.tolist(), self._coordinator is not None
        states = {
            name: accumulator.export_state(is_distributed)
            for name, accumulator in accumulators.items()
        }
        return EpochState(totals, states)

    def compute_value(self, name: str, states: Sequence[EpochState]) -> float:
        """Return the value `name` on the rows of all `states` together."""
        means = self._compute_means(np.sum([state.totals for state in states], axis=0).tolist())
        accumulated = [state.accumulated for state in states]
        return (means | self._compute_accumulated_metrics(accumulated, name))[name]

    def _compute_means(self, totals: list[float]) -> dict[str, float]:
        *totals, loss_weight, row_count = totals
        if not row_count:
            raise ValueError(
                "data yielded no batch; an IterableDataset or a sampler must restart on each "
                "call of __iter__"
            )
        if not loss_weight:
            raise ValueError(
                "class_weight is 0 for all evaluated rows, so the mean loss is undefined; give "
                "one of their classes a positive weight"
            )
        # With every label ignored the mean is 0, as it is for one batch.
        entries = zip(self._metric_specs, totals, totals[len(self._metric_specs) :], strict=False)
        return {spec.name: total / (denominator or 1) for spec, total, denominator in entries}

    def _compute_accumulated_metrics(
        self, states: Sequence[dict[str, Any]], only_name: str | None = None
    ) -> dict[str, float]:
        values = {
            name: accumulator.compute_value([state[name] for state in states if name in state])
            for name, accumulator in self._accumulators.items()
            if only_name in (None, name)
        }
        return {name: value for name, value in values.items() if value is not None}

    def _make_accumulators(self) -> dict[str, Any]:
        accumulators: dict[str, Any] = {}
        for spec in self._metric_specs:
            if isinstance(spec.builtin, SummaryMetric):
                accumulators[spec.name] = SummaryAccumulator(spec)
            elif spec.requires_outputs:
                device, is_strided = self._totals.backend, self._gradient_reducer is not None
                accumulators[spec.name] = OutputAccumulator(spec, device, is_strided)
        return accumulators

    def _run_first_step(self, batch: Any, contributes: bool = True) -> Any:
        """Run the first step, eagerly if custom losses or metrics must be analyzed."""
        if self._requires_analysis:
            results = self._eager_step(batch, contributes, self._analyze_metrics)
        else:
            results = (
                self._step(batch)
                if self._gradient_reducer is None
                else self._step(batch, contributes)
            )
        self._is_first_batch = False
        if self._is_training:
            self.input_scales = measure_input_scales(
                self._model, batch[0], self.batch_source.feature_names
            )
        return results

    @no_grad()
    def _analyze_metrics(self, output: Any, target: Tensor) -> None:
        if len(target) > 1:
            self._output_ndims += [getattr(leaf, "ndim", 0) for leaf in pytree.tree_leaves(output)]
        batch = RowBatch.from_arguments(output, target, find_row_axes(output, len(target)))
        functions = [spec.function for spec in self._metric_specs]
        # In eval(), the extra calls update no statistics in a loss module.
        with use_eval_mode(find_referenced(functions, Module)):
            for spec in self._metric_specs:
                is_weighted = self.batch_source.is_weighted or (
                    spec.is_loss and self._has_class_weights
                )
                if spec.requires_analysis:
                    spec.analyze_first_batch(batch, self._is_training, is_weighted)
            loss_spec = self._metric_specs[0]
            if (
                self._gradient_reducer is not None
                and not self._gradient_reducer.coordinator.rank
                and not loss_spec.is_built_in
            ):
                warn_unless_shardable(loss_spec, output, target)


def _compute_batch_metric(
    metric: MetricSpec, output: Any, target: Tensor, weights: Tensor | None, results: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """Return the sum and denominator of a mean. For any other metric, add its data to `results`."""
    if metric.builtin is not None:
        if not isinstance(output, Tensor):
            raise TypeError(
                f"metric {metric.name!r} requires a model that returns one tensor, got "
                f"{type(output).__name__}; pass a function of (output, target)"
            )
        summary = metric.builtin.summarize_batch(output, target, weights, metric.output_format)
        if isinstance(metric.builtin, MeanMetric):
            return summary
        results[metric.name] = summary
    elif metric.requires_outputs:
        detached = pytree.tree_map(lambda x: x.detach() if isinstance(x, Tensor) else x, output)
        results[metric.name] = detached, target, weights
    else:
        initial_buffers = [] if weights is None else copy_buffers(metric)
        value = metric.function(output, target)
        if not isinstance(value, Tensor):
            value = as_tensor(value, dtypes.float64, target.backend)
        if weights is not None:
            value = apply_sample_weights(metric, output, target, value, weights, initial_buffers)
        return compute_sum_and_weight(metric, output, target, value, weights)
    return None, None


def _require_finite(loss: Tensor) -> None:
    check_condition(loss.isfinite(), NonFiniteLossError("the loss is not finite"))


def _pack_scalars(values: list[Tensor | None], default: Tensor) -> Tensor:
    """Like `stack`, which would cost a compiled step a kernel for each value."""
    indices = arange(len(values), device=default.backend)
    for index, value in enumerate(values):
        if value is not None:
            default = default.where(indices != index, value)
    return default


def _compute_mean_weight(source: BatchSource, class_weights: ClassWeights | None) -> float:
    """Return the mean weight of all rows.

    A per-batch mean would bias the gradient, and cancel the weight of a single-row batch.
    """
    weights = np.ones(1) if source.sample_weights is None else source.sample_weights
    if mean := np.mean(weights if class_weights is None else weights * class_weights.row_weights):
        return float(mean)
    raise ValueError(
        "class_weight is 0 for all training rows; give one of their classes a positive weight"
    )


def _require_scalar_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_fn must return a Tensor, got {type(loss).__name__}")
    if loss.numel() != 1:
        raise ShapeError(
            f"loss_fn must return a scalar, got shape {tuple(loss.shape)}; reduce it with .mean()"
        )
    return loss
