"""Runs one call under the tracer and builds its `Trace`."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Container, Hashable
from contextlib import closing
from typing import Any

from anygrad.backend import resolve_backend
from anygrad.backend.registry import backend_selection
from anygrad.compiler.ir.graph import BoundGraph, Graph, GraphInput, find_live_nodes
from anygrad.compiler.ir.ops import SIDE_EFFECT_OPS
from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing import stored_values
from anygrad.compiler.tracing.guards import tensor_guards
from anygrad.compiler.tracing.guards.base import Guard, find_failed_guard
from anygrad.compiler.tracing.guards.builder import GuardBuilder, build_guards
from anygrad.compiler.tracing.guards.executed_code import ExecutedCode
from anygrad.compiler.tracing.guards.trace_rules import get_user_source_location
from anygrad.compiler.tracing.inputs import CallInputs
from anygrad.compiler.tracing.outputs import OutputCodegen, unwrap_proxies
from anygrad.compiler.tracing.trace import ScalarMutation, Trace
from anygrad.compiler.tracing.tracer import ExternalTensor, InputAlias, Tracer
from anygrad.core.context import context
from anygrad.core.op import Node
from anygrad.core.symbolic_scalars import RandomState
from anygrad.ops.random import current_generator


class TraceHistory:
    """The code and tensors that earlier calls used, which locate the state to snapshot."""

    def __init__(self) -> None:
        self.executed_code = ExecutedCode()
        self.used_tensor_ids: set[int] = set()
        self.rebound_slot_ids: set[Hashable] = set()


def trace_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: TraceHistory,
    fullgraph: bool,
) -> tuple[Any, Trace]:
    """Call `function` once, and return its result and its trace."""
    with closing(Tracer(GlobalsTable(), fullgraph)) as tracer:
        capture = _Capture(
            function, CallInputs(tracer.globals_table, args, kwargs), tracer, history
        )
        return capture.build_trace(capture.run_function())


class _Capture:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: CallInputs,
        tracer: Tracer,
        history: TraceHistory,
    ) -> None:
        self._function, self._arguments, self._history = function, arguments, history
        self._tracer, self._globals_table = tracer, tracer.globals_table
        self._executed_code = ExecutedCode()
        self._global_state_guards = _build_global_state_guards(self._globals_table)
        self._unsupported_reason: str | None = None
        self._side_effect_reason: str | None = None
        self._initial_state = self._snapshot_state()

    def _traverse_state(
        self, globals_table: GlobalsTable, code: ExecutedCode, slot_ids: Container[Hashable]
    ) -> GuardBuilder:
        roots = [(self._function, "the function"), *self._arguments.objects]
        return build_guards(globals_table, code, roots, self._history.used_tensor_ids, slot_ids)

    def _snapshot_state(self) -> GuardBuilder:
        """Return the guards on the state before the call, and make its dynamic slots inputs."""
        code = self._history.executed_code
        state = self._traverse_state(GlobalsTable(), code, self._history.rebound_slot_ids)
        if not state.dynamic_slots:
            return state
        for snapshot in state.dynamic_slots.values():
            self._arguments.add_slot(*snapshot)
        # The slots' values may have added roots.
        return self._traverse_state(GlobalsTable(), code, state.dynamic_slots)

    def run_function(self) -> Any:
        tracer, history, initial_state = self._tracer, self._history, self._initial_state
        for argument in self._arguments.tensors:
            tracer.add_input(*argument)
        with self._arguments.substitute_proxies() as (args, kwargs), tracer.enable_tracing():
            result = self._executed_code.profile_call(lambda: self._function(*args, **kwargs))
        tracer.scalar_tracer.is_active = False
        self._unsupported_reason = tracer.unsupported_reason
        history.executed_code.merge_from(self._executed_code)
        history.used_tensor_ids.update(tracer.external_tensors)
        history.rebound_slot_ids |= stored_values.find_rebound_slots(initial_state)
        self._detect_mutations(initial_state)
        return result

    def build_trace(self, result: Any) -> tuple[Any, Trace]:
        tracer, scalar_tracer = self._tracer, self._tracer.scalar_tracer
        builder = self._traverse_state(
            self._globals_table, self._executed_code, self._initial_state.dynamic_slots
        )
        if source_name := stored_values.find_untracked_store(self._initial_state, builder):
            self._report_side_effect(
                f"changes {source_name}", self._find_source_location(source_name)
            )
        for tensor, source_name in builder.tensors:
            tracer.track_named_tensor(tensor, source_name)
        output_codegen = OutputCodegen(tracer, self._arguments.containers, builder.visited_objects)
        result_source = output_codegen.emit_value(result)
        has_proxies = output_codegen.has_proxies
        mutated_ids = stored_values.emit_stores(self._initial_state, output_codegen)
        stored_values.unwrap_stored_proxies(self._initial_state, builder)
        for owner in tracer.grads_written.values():
            output_codegen.emit_grad_assignment(owner)
        counter_lines = scalar_tracer.find_counter_dependent_lines()
        mutations = [
            ScalarMutation(tracked_dict, key, output_codegen.emit_value(x))
            for tracked_dict, key, x in scalar_tracer.pop_mutations()
        ]
        metadata_updates = [
            line
            for external in tracer.external_tensors.values()
            for line in self._emit_metadata_updates(external)
        ]
        aliases = tracer.list_input_aliases()
        guards = self._build_guards(builder, aliases)
        guards += stored_values.build_container_guards(self._arguments, builder, mutated_ids)
        if builder.unsupported_reason is not None:
            self._mark_unsupported(*builder.unsupported_reason)
        if output_codegen.unsupported_reason is not None:
            self._mark_unsupported(output_codegen.unsupported_reason)
        if not tensor_guards.are_inputs_disjoint(aliases):
            self._mark_unsupported("writes to memory that two of its tensors share")
        opaque_call = self._executed_code.opaque_call or _describe_unguarded_closure(builder)
        is_reason_tentative = self._unsupported_reason is None and opaque_call is not None
        self._unsupported_reason = (
            tracer.unsupported_reason or opaque_call or self._unsupported_reason
        )
        graph, inputs = self._build_graph(aliases, output_codegen)
        if not (
            scalar_tracer.has_new_state or self._unsupported_reason or self._side_effect_reason
        ):
            self._detect_escaped_values(output_codegen.reachable_ids)
        trace = Trace(
            globals_table=self._globals_table,
            source_location=self._find_source_location(""),
            guards=guards,
            definition_guards=builder.definitions.guards,
            fast_tensor_guard=None
            if self._unsupported_reason
            else tensor_guards.build_fast_tensor_guard(tracer, aliases, graph.backend),
            tracked_dicts=list(
                {
                    id(tracked_dict): tracked_dict
                    for tracked_dict in (*scalar_tracer.sources.values(), *builder.tracked_dicts)
                }.values()
            ),
            scalar_lines=scalar_tracer.lines,
            counter_lines=counter_lines,
            scalar_variables=list(scalar_tracer.variables.values()),
            scalar_mutations=mutations,
            side_effects=scalar_tracer.side_effects,
            graph=graph,
            graph_lines=[] if self._unsupported_reason else graph.format_lines(),
            dynamic_input_sources=[f"{alias.variable}_array" for alias in inputs if alias.variable],
            setup=output_codegen.setup,
            epilogue=[
                *_emit_version_bumps(inputs, self._globals_table),
                *metadata_updates,
                *output_codegen.lines,
            ],
            result=result_source,
            unsupported_reason=self._unsupported_reason,
            is_reason_tentative=is_reason_tentative,
            side_effect_reason=self._side_effect_reason,
            is_complete=self._executed_code.is_complete,
            is_setup=scalar_tracer.has_new_state,
        )
        return unwrap_proxies(result) if has_proxies else result, trace

    def _mark_unsupported(self, reason: str, source_name: str = "") -> None:
        self._unsupported_reason = (
            self._unsupported_reason or f"{self._find_source_location(source_name)} {reason}"
        )

    def _report_side_effect(self, reason: str, location: str) -> None:
        self._side_effect_reason = self._side_effect_reason or f"{location} {reason}"

    def _find_source_location(self, source_name: str) -> str:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        definition_location = (
            get_user_source_location()
            if code is None
            else f"{code.co_filename}:{code.co_firstlineno}"
        )
        return self._executed_code.find_source_location(source_name) or definition_location

    def _detect_mutations(self, initial_state: GuardBuilder) -> None:
        if generator_name := initial_state.find_advanced_generator():
            self._report_side_effect(
                f"draws from {generator_name}", self._find_source_location(generator_name)
            )
        elif failed_guard := (
            find_failed_guard(initial_state.guards, initial_state.globals_table)
            or find_failed_guard(self._global_state_guards, self._globals_table)
            or self._arguments.find_changed_argument()
        ):
            self._report_side_effect(
                f"changes {failed_guard.source_name}",
                self._find_source_location(failed_guard.source_name),
            )

    def _emit_metadata_updates(self, external: ExternalTensor) -> list[str]:
        """Return lines that repeat the call's changes to a tensor, except its values and grad."""
        tensor, source_name = external.tensor, external.source_name
        grad_target = tensor._get_grad_target()
        if tensor._storage is not external.storage or tensor._view_ops is not external.view_ops:
            self._report_side_effect(
                f"replaces the .data of {source_name}; use .copy_()",
                self._find_source_location("data"),
            )
        elif vars(tensor).keys() != external.attributes:
            changed_names = " ".join(vars(tensor).keys() ^ external.attributes)
            self._report_side_effect(
                f"changes the attributes of {source_name}",
                self._find_source_location(changed_names),
            )
        elif grad_target is not external.grad_target:
            if Node not in (type(grad_target), type(external.grad_target)):
                return [f"{external.source}.requires_grad = {grad_target is not None}"]
            self._mark_unsupported(
                f"changes the autograd history of {source_name} in place", source_name
            )
        return []

    def _build_guards(self, builder: GuardBuilder, aliases: list[InputAlias]) -> list[Guard]:
        """Return all guards, each after the guards that bind its variables."""
        tracer, globals_table = self._tracer, self._globals_table
        guards = [
            *self._global_state_guards,
            *self._arguments.slot_reads,
            *self._arguments.guards,
            *tracer.guards,
        ]
        for external in tracer.external_tensors.values():
            guards += tensor_guards.build_tensor_guards(external, globals_table)
        guards += tensor_guards.build_aliasing_guards(aliases, globals_table)
        guards += tensor_guards.build_identity_guards(tracer, builder.name_usage.compares_identity)
        if any(isinstance(source, RandomState) for source in tracer.scalar_tracer.sources.values()):
            variable = globals_table.bind_object(current_generator)
            expression = f"{variable}.get() is {globals_table.bind_object(current_generator.get())}"
            guards.append(Guard(expression, "the default generator"))
        return guards + builder.guards

    def _build_graph(
        self, aliases: list[InputAlias], output_codegen: OutputCodegen
    ) -> tuple[Graph, list[InputAlias]]:
        """Return the graph of live nodes, and the aliases that are its inputs."""
        tracer = self._tracer
        mutations = {
            alias.initial_node: alias.current_node for alias in aliases if alias.is_written
        }
        effects = [node for node in tracer.nodes if node.op in SIDE_EFFECT_OPS]
        roots = [
            *output_codegen.outputs,
            *output_codegen.lazy_grads,
            *mutations,
            *mutations.values(),
            *effects,
        ]
        nodes = find_live_nodes(roots, tracer.nodes)
        backends = {node.backend for node in nodes if node.backend is not None}
        if len(backends) > 1:
            self._mark_unsupported("computes on multiple devices; compile one function per device")
        backend = backends.pop() if backends else resolve_backend(None)
        if self._unsupported_reason is not None:  # The graph never runs, so it must hold no memory.
            return Graph(backend, [], [], []), []
        live_nodes = set(nodes)
        aliases = [alias for alias in aliases if alias.initial_node in live_nodes]
        parameter_storages = {
            external.storage
            for external in tracer.external_tensors.values()
            if external.grad_target is not None
        }
        inputs = [
            GraphInput(
                alias.initial_node,
                backend.get_strides(alias.array),
                is_parameter=alias.storage in parameter_storages,
            )
            for alias in aliases
        ]
        scalars = [node for node in nodes if node.op == "scalar"]
        graph = BoundGraph(
            backend,
            nodes,
            inputs,
            scalars,
            mutations,
            output_codegen.outputs,
            output_codegen.lazy_grads,
            {alias.initial_node: alias.array for alias in aliases if not alias.variable},
        )
        return graph, aliases

    def _detect_escaped_values(self, reachable_ids: set[int]) -> None:
        if self._tracer.find_escaped_value_location(reachable_ids) is not None:
            gc.collect()  # The value may be garbage in a reference cycle.
        if (location := self._tracer.find_escaped_value_location(reachable_ids)) is not None:
            reason = "creates a value that escapes the function without being returned"
            self._report_side_effect(reason, location or self._find_source_location(""))


def _describe_unguarded_closure(builder: GuardBuilder) -> str | None:
    if builder.unsupported_reason is not None or (code := builder.find_unguarded_closure()) is None:
        return None
    return (
        f"{code.co_filename}:{code.co_firstlineno} runs {code.co_qualname}, whose closure "
        "cannot be reached from the compiled function"
    )


def _build_global_state_guards(globals_table: GlobalsTable) -> list[Guard]:
    backend, config_token = (
        globals_table.bind_object(resolve_backend(None)),
        globals_table.bind_object(context.autocast.config_token),
    )
    return [
        Guard(
            f"{globals_table.bind_object(context)}.grad_enabled is {context.grad_enabled}",
            "the grad mode",
        ),
        Guard(
            f"{globals_table.bind_object(backend_selection)}.backend is {backend}",
            "the chosen backend",
        ),
        Guard(
            f"{globals_table.bind_object(context)}.autocast.config_token is {config_token}",
            "the default dtype, autocast, the precision of products or determinism",
        ),
    ]


def _emit_version_bumps(aliases: list[InputAlias], globals_table: GlobalsTable) -> list[str]:
    """Return lines that increment the version of each storage that the executable mutates."""
    lines = []
    for alias in aliases:
        if alias.is_written and (tensor := alias.variable):
            write_back = f"{tensor}._storage.overwrite_view({tensor}._view_ops, {tensor}_array)"
            lines.append(f"if {tensor}._array is None: {write_back}")  # The view was a copy.
            lines.append(f"{tensor}._storage.version += 1")
        elif alias.is_written:
            lines.append(f"{globals_table.bind_object(alias.storage)}.version += 1")
    return lines
