"""The base class of layers and models."""

from __future__ import annotations

import builtins
import re
import reprlib
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from anygrad.backend import Device, DType, dtypes
from anygrad.core.context import context
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.nn.hooks import Hook, HookHandle, call_with_hooks
from anygrad.nn.interop import reject_torch_object
from anygrad.nn.parameter import Parameter
from anygrad.ops.convert import Operand, parse_to_arguments
from anygrad.ops.mutation import convert_like

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Member: TypeAlias = "Module | Parameter"

_ancestors: ContextVar[tuple[int, ...]] = ContextVar("ancestors", default=())


class IncompatibleKeys(NamedTuple):
    """The result of `load_state_dict`: the missing keys and the unexpected keys."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


@dataclass(frozen=True)
class _ContainedModules:
    """The modules in a parent's built-in containers, grouped by their mode when first recorded.

    This is not a tuple, so that member traversal skips it.
    """

    training: tuple[Module, ...] = ()
    evaluating: tuple[Module, ...] = ()


if TYPE_CHECKING:

    class _HasForward(Protocol[T_co]):
        @property
        def forward(self) -> T_co: ...

    class _ForwardSignature:
        """Types a module's `__call__` with the signature and overloads of its `forward`."""

        def __get__(self, module: _HasForward[T], owner: object = None) -> T: ...


class Module:
    """The base class of layers and models. Subclass it, and define `forward`.

    Its parameters and submodules are its attributes of those types, including those inside lists,
    tuples and dicts. There is no registration step, so calling `super().__init__()` is optional.
    """

    training = True
    _buffer_is_saved: Mapping[str, bool] = {}
    _call_hooks: tuple[Hook, ...] = ()
    _contained_modules = _ContainedModules()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Call the module instead of this method, so that its hooks run.

        Args:
            *args: The inputs, defined by the subclass.
            **kwargs: The keyword inputs, defined by the subclass.

        Returns:
            The output, defined by the subclass.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define forward()")

    if TYPE_CHECKING:
        __call__: ClassVar[_ForwardSignature]

        def __getattr__(self, name: str) -> Any:
            """Type buffers and dynamically added members as `Any`."""

    else:

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if context.module_observer is not None:
                context.module_observer(self, False)
            if self._call_hooks:
                return call_with_hooks(self, args, kwargs)
            return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Register a hook that runs before each call.

        Args:
            hook: Called as `hook(module, args)`; a result other than None replaces `args`.
            prepend: Whether the hook runs before the existing hooks.
            with_kwargs: Whether to call `hook(module, args, kwargs)`, which returns None or `(args,
                kwargs)`.

        Returns:
            A handle whose `remove()` unregisters the hook.
        """
        return HookHandle(self, Hook("forward_pre", hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> HookHandle:
        """Register a hook that runs after each call.

        Args:
            hook: Called as `hook(module, args, output)`; a result other than None replaces
                `output`.
            prepend: Whether the hook runs before the existing hooks.
            with_kwargs: Whether to call `hook(module, args, kwargs, output)`.
            always_call: Whether the hook also runs if the call raises.

        Returns:
            A handle whose `remove()` unregisters the hook.
        """
        return HookHandle(self, Hook("forward", hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> HookHandle:
        """Register a hook that runs before the backward pass of each call.

        Args:
            hook: Called as `hook(module, grad_output)`; a result other than None replaces
                `grad_output`.
            prepend: Whether the hook runs before the existing hooks.

        Returns:
            A handle whose `remove()` unregisters the hook.
        """
        return HookHandle(self, Hook("backward_pre", hook), prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> HookHandle:
        """Register a hook that runs after the backward pass of each call.

        Args:
            hook: Called as `hook(module, grad_input, grad_output)`; a result other than None
                replaces `grad_input`.
            prepend: Whether the hook runs before the existing hooks.

        Returns:
            A handle whose `remove()` unregisters the hook.
        """
        return HookHandle(self, Hook("backward", hook), prepend)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"cannot replace the parameter {name!r} with a {type(value).__name__}, which is "
                f"not trainable; wrap it in nn.Parameter, or use {name}.assign(value)"
            )
        if name in self._buffer_is_saved and not isinstance(value, Tensor | None):
            raise TypeError(
                f"cannot replace the buffer {name!r} by a {type(value).__name__}; "
                f"wrap it in anygrad.tensor, or use {name}.assign(value)"
            )
        # Exhaust the iterator: it raises on any PyTorch object in `value`.
        has_members = bool(list(_iter_nested_members(name, value, set())))
        if context.module_observer is not None:
            context.module_observer(self, not vars(self))
        super().__setattr__(name, value)
        if has_members and not isinstance(value, Module | Parameter):
            self._record_contained_modules(records_eval_mode=True)

    def _record_contained_modules(self, *, records_eval_mode: bool) -> None:
        """Update `_contained_modules`. A module that is already there keeps its group."""
        modules = {
            id(member): member
            for name, value in self._get_attributes()
            if isinstance(value, list | tuple | dict)
            for _, member in _iter_nested_members(name, value, set())
            if isinstance(member, Module)
        }
        previous = self._contained_modules
        known_ids = set(map(id, (*previous.training, *previous.evaluating)))
        if modules.keys() == known_ids:
            return
        eval_ids = set(map(id, previous.evaluating))
        if records_eval_mode:
            eval_ids |= {key for key in modules.keys() - known_ids if not modules[key].training}
        self._contained_modules = _ContainedModules(
            tuple(module for key, module in modules.items() if key not in eval_ids),
            tuple(module for key, module in modules.items() if key in eval_ids),
        )

    def _check_member(self, name: str, value: Any, member_type: builtins.type) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(Module, name):
            raise KeyError(
                "name must be a non-empty string without '.' that is not an attribute of Module, "
                f"got {name!r}"
            )
        if value is not None and not isinstance(value, member_type):
            reject_torch_object(name, value)
            raise TypeError(
                f"{name!r} must be a {member_type.__name__}, got {type(value).__name__}"
            )

    def add_module(self, name: str, module: Module | None) -> None:
        """Set the submodule `name`.

        Args:
            name: The attribute name; it must not be empty, contain a dot, or name an attribute of
                `Module`.
            module: The submodule, or None.

        Raises:
            KeyError: If `name` is invalid.
            TypeError: If `module` is not a `Module` or None.
        """
        self._check_member(name, module, Module)
        setattr(self, name, module)

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Set the parameter `name`.

        Args:
            name: The attribute name; it must not be empty, contain a dot, or name an attribute of
                `Module`.
            param: The parameter, or None.

        Raises:
            KeyError: If `name` is invalid.
            TypeError: If `param` is not a `Parameter` or None.
        """
        self._check_member(name, param, Parameter)
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Set the buffer `name`: a non-trainable tensor that `to` converts with the module.

        Args:
            name: The attribute name; it must not be empty, contain a dot, or name an attribute of
                `Module`.
            tensor: The buffer, or None.
            persistent: Whether `state_dict` includes the buffer.

        Raises:
            KeyError: If `name` is invalid.
            TypeError: If `tensor` is not a `Tensor` or None.
        """
        self._check_member(name, tensor, Tensor)
        setattr(self, name, tensor.detach() if isinstance(tensor, Parameter) else tensor)
        self._buffer_is_saved = {**self._buffer_is_saved, name: persistent}

    def get_submodule(self, target: str) -> Module:
        """Look up a submodule by its path in `named_modules`.

        Args:
            target: A dotted path relative to this module.

        Returns:
            The submodule.

        Raises:
            AttributeError: If `target` is not a submodule.
        """
        return self._find_member("submodule", target, self.named_modules(remove_duplicate=False))

    def get_parameter(self, target: str) -> Parameter:
        """Look up a parameter by its path in `named_parameters`.

        Args:
            target: A dotted path relative to this module.

        Returns:
            The parameter.

        Raises:
            AttributeError: If `target` is not a parameter.
        """
        return self._find_member("parameter", target, self.named_parameters(remove_duplicate=False))

    def get_buffer(self, target: str) -> Tensor:
        """Look up a buffer by its path in `named_buffers`.

        Args:
            target: A dotted path relative to this module.

        Returns:
            The buffer.

        Raises:
            AttributeError: If `target` is not a buffer.
        """
        return self._find_member("buffer", target, self.named_buffers(remove_duplicate=False))

    def _find_member(
        self, member_kind: str, target: str, named_members: Iterable[tuple[str, T]]
    ) -> T:
        for name, member in named_members:
            if name == target:
                return member
        raise AttributeError(
            f"{type(self).__name__} has no {member_kind} {target!r}; print the module to list its "
            "submodules"
        )

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Set the submodule at the path `target`.

        Args:
            target: A dotted path relative to this module.
            module: The new submodule.
            strict: Whether `target` must already exist; otherwise only its parent must.

        Raises:
            AttributeError: If a required submodule does not exist, or `target` is another kind of
                attribute.
        """
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            self.get_submodule(target)
        parent.add_module(name, module)

    def _get_attributes(self) -> Iterable[tuple[str, Any]]:
        """Return the `(name, value)` pairs to search for members. Containers add their items."""
        return vars(self).items()

    def _iter_members(self, visited_ids: set[int]) -> Iterator[tuple[str, Member]]:
        """Yield the parameters and submodules, skipping container items in `visited_ids`."""
        for name, value in list(self._get_attributes()):
            if isinstance(value, Module | Parameter):
                yield name, value
            elif isinstance(value, list | tuple | dict):
                for path, member in _iter_nested_members(name, value, set()):
                    if id(member) not in visited_ids:
                        visited_ids.update(_collect_attribute_member_ids(member))
                        yield path, member

    def _walk_modules(
        self, prefix: str = ""
    ) -> Iterator[tuple[str, Module, list[tuple[str, Member]]]]:
        """Yield `(path, module, members)` in pre-order, once for each path of a module."""
        visited_ids = _collect_attribute_member_ids(self)
        stack: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while stack:
            path, module, ancestors = stack.pop()
            ancestors += (id(module),)
            members = [
                (n, m) for n, m in module._iter_members(visited_ids) if id(m) not in ancestors
            ]
            yield path, module, members
            stack += [
                (_join_path(path, n), m, ancestors)
                for n, m in members[::-1]
                if isinstance(m, Module)
            ]

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """Iterate over this module and its descendants, with their dotted paths.

        Args:
            prefix: A prefix for each name.
            remove_duplicate: Whether to yield a shared member only under its first name.

        Returns:
            An iterator of `(path, module)` pairs.
        """
        named_members = ((path, module) for path, module, _ in self._walk_modules(prefix))
        return _remove_duplicates(named_members) if remove_duplicate else named_members

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Return an iterator of `(name, module)` pairs of the direct submodules."""
        return _remove_duplicates(self._modules.items())

    @property
    def _modules(self) -> Mapping[str, Module]:
        """The read-only map of children by name. Private in PyTorch too, but widely used."""
        return MappingProxyType(
            {n: m for n, m in next(self._walk_modules())[2] if isinstance(m, Module)}
        )

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Iterate over the parameters, with their dotted paths.

        Args:
            prefix: A prefix for each name.
            recurse: Whether to include the members of submodules.
            remove_duplicate: Whether to yield a shared member only under its first name.

        Returns:
            An iterator of `(path, parameter)` pairs.
        """
        named_members = (
            (_join_path(path, name), member)
            for path, module, members in self._walk_modules(prefix)
            for name, member in members
            if isinstance(member, Parameter) and (recurse or module is self)
        )
        return _remove_duplicates(named_members) if remove_duplicate else named_members

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Iterate over the buffers, with their dotted paths.

        Args:
            prefix: A prefix for each name.
            recurse: Whether to include the members of submodules.
            remove_duplicate: Whether to yield a shared member only under its first name.

        Returns:
            An iterator of `(path, buffer)` pairs.
        """
        named_members = (
            (_join_path(path, name), buffer)
            for path, module, _ in self._walk_modules(prefix)
            for name, buffer in module._get_direct_buffers()
            if recurse or module is self
        )
        return _remove_duplicates(named_members) if remove_duplicate else named_members

    def _get_direct_buffers(self) -> list[tuple[str, Tensor]]:
        buffers = ((name, vars(self).get(name)) for name in self._buffer_is_saved)
        return [
            (name, buffer) for name, buffer in buffers if not isinstance(buffer, Parameter | None)
        ]

    def modules(self) -> Iterator[Module]:
        """Return an iterator over this module and its descendants, without duplicates."""
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Module]:
        """Return an iterator over the direct submodules, without duplicates."""
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Iterate over the parameters.

        Args:
            recurse: Whether to include the members of submodules.

        Returns:
            An iterator that yields each parameter once.
        """
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Iterate over the buffers.

        Args:
            recurse: Whether to include the members of submodules.

        Returns:
            An iterator that yields each buffer once.
        """
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def weights(self) -> list[Parameter]:
        """Return the parameters to regularize: matrices, and vectors named `w...` or `coef...`.

        Biases, and the scales of modules with the word `Norm` in their class name, are excluded.
        """
        named_members = (
            (name, member)
            for _, module, members in self._walk_modules()
            for name, member in members
            if isinstance(member, Parameter) and _is_weight(module, name, member)
        )
        return [parameter for _, parameter in _remove_duplicates(named_members)]

    def biases(self) -> list[Parameter]:
        """Return the parameters that `weights()` excludes."""
        penalized = set(Module.weights(self))
        return [parameter for parameter in self.parameters() if parameter not in penalized]

    def _visit_children(self, visit: Callable[[Module], object]) -> None:
        """Call `visit` on each child, skipping back-references to an ancestor being visited."""
        token = _ancestors.set(ancestors := (*_ancestors.get(), id(self)))
        try:
            for child in self.children():
                if id(child) not in ancestors:
                    visit(child)
        finally:
            _ancestors.reset(token)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on each descendant in post-order, and then on this module.

        Args:
            fn: A function of one module.

        Returns:
            This module.
        """
        self._record_contained_modules(records_eval_mode=self.training)  # `fn` may change modes.
        self._visit_children(lambda child: child.apply(fn))
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of this module and its descendants.

        A module that was in evaluation mode when it was added to a built-in list, tuple or dict
        stays in evaluation mode, as a frozen teacher model requires.

        Args:
            mode: True for training mode, False for evaluation mode.

        Returns:
            This module.

        Raises:
            TypeError: If `mode` is not a bool.
        """
        if not isinstance(mode, bool):
            raise TypeError(
                f"mode must be True or False, got {type(mode).__name__}; to train a model, use "
                "anygrad.fit"
            )
        # Record the modules that were added to a container after it was assigned.
        self._record_contained_modules(records_eval_mode=self.training)
        skipped_ids = set(map(id, self._contained_modules.evaluating if mode else ()))
        skipped_ids -= {id(value) for _, value in self._get_attributes()}
        self.training = mode

        def set_child_mode(child: Module) -> None:
            if id(child) not in skipped_ids:
                child.train(mode)

        self._visit_children(set_child_mode)
        return self

    def eval(self) -> Self:
        """Set evaluation mode: dropout is disabled, and batch norm uses its running statistics.

        Returns:
            This module.
        """
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on all parameters.

        Args:
            requires_grad: True to unfreeze the parameters, False to freeze them.

        Returns:
            This module.
        """
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients of all parameters.

        Args:
            set_to_none: Whether to set each gradient to None instead of filling it with zeros.
        """
        for parameter in self.parameters():
            parameter.zero_grad(set_to_none)

    @no_grad()
    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the parameters, their gradients and the buffers in place.

        Args:
            *args: A device, a dtype or a tensor, as in `Tensor.to`. A dtype applies only to
                floating-point tensors.
            **kwargs: The keyword arguments of `Tensor.to`.

        Returns:
            This module.

        Raises:
            TypeError: If the dtype is not floating-point.
        """
        backend, dtype = parse_to_arguments(*args, **kwargs)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"Module.to requires a floating-point dtype, got {dtype}")

        def convert_tensor(x: Tensor) -> Tensor:
            return x.to(backend, dtype if x.is_floating_point() else None)

        # Everything is converted before anything is replaced, so a failure changes nothing.
        updates = [
            (x, convert_tensor(x), None if x.grad is None else convert_tensor(x.grad))
            for x in self.parameters()
        ]
        buffers = {
            buffer: buffer.to(backend, module._get_buffer_dtype(name, dtype))
            if dtype is not None and buffer.is_floating_point()
            else buffer.to(backend)
            for module in self.modules()
            for name, buffer in module._get_direct_buffers()
        }
        for tensor, values, grad in updates:
            tensor.data, tensor.grad = values, grad
        for module in self.modules():
            # Replace buffers instead of mutating them: the caller may still use the registered
            # tensor.
            for name, buffer in module._get_direct_buffers():
                setattr(module, name, buffers[buffer])
        return self

    def _get_buffer_dtype(self, name: str, dtype: DType) -> DType:
        """Return the dtype that `to(dtype)` gives to the floating-point buffer `name`."""
        return dtype

    def cpu(self) -> Self:
        """Move the parameters and buffers to the CPU, and return this module."""
        return self.to("cpu")

    def cuda(self, device: int | str | Device | None = None) -> Self:
        """Move the parameters and buffers to a GPU.

        Args:
            device: The GPU or its index; None selects the current GPU.

        Returns:
            This module.
        """
        return self.to("cuda" if device is None else device)

    def _iter_state_tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for path, module, members in self._walk_modules():
            parameters = [(n, m) for n, m in members if isinstance(m, Parameter)]
            buffers = [
                (n, b) for n, b in module._get_direct_buffers() if module._buffer_is_saved[n]
            ]
            yield from ((prefix + _join_path(path, n), x) for n, x in (*parameters, *buffers))

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> OrderedDict[str, Tensor]:
        """Return the parameters and persistent buffers by dotted path.

        Args:
            prefix: A prefix for each name.
            keep_vars: Whether to return the tensors themselves instead of detached views.

        Returns:
            An ordered dict of tensors that share the module's memory, as in PyTorch.
        """
        tensors = dict(self._iter_state_tensors(prefix))
        for path, module, _ in self._walk_modules():
            tensors |= {
                prefix + _join_path(path, n): x for n, x in module._get_optional_state().items()
            }
        return OrderedDict((n, x if keep_vars else x.detach()) for n, x in tensors.items())

    def _get_optional_state(self) -> dict[str, Tensor]:
        """Return this module's `state_dict` entries that `load_state_dict` does not require."""
        return {}

    def _extract_optional_state(self, state: dict[str, Operand], prefix: str) -> dict[str, Tensor]:
        """Pop the optional entries under `prefix`, and convert them for `_set_optional_state`."""
        return {}

    def _set_optional_state(self, state: dict[str, Tensor]) -> None:
        """Replace the optional state, after the parameters and buffers have been loaded."""

    @no_grad()
    def load_state_dict(
        self, state_dict: Mapping[str, Operand], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy `state_dict` into the parameters and buffers. If it raises, nothing is modified.

        Args:
            state_dict: The values by dotted path.
            strict: Whether missing or unexpected keys are an error.

        Returns:
            The missing keys and the unexpected keys.

        Raises:
            TypeError: If `state_dict` is not a mapping.
            RuntimeError: If a shape differs, or `strict` is True and the keys differ.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"state_dict must be a mapping, got {type(state_dict).__name__}; pass "
                "model.state_dict()"
            )
        targets, state_dict = dict(self._iter_state_tensors()), dict(state_dict)
        optional_states = [
            (module, module._extract_optional_state(state_dict, _join_path(path, "")))
            for path, module, _ in self._walk_modules()
        ]
        keys = IncompatibleKeys(
            [name for name in targets if name not in state_dict],
            [name for name in state_dict if name not in targets],
        )
        # Clone, because a value may alias a target that is written earlier.
        values = {
            n: convert_like(state_dict[n], x).clone() for n, x in targets.items() if n in state_dict
        }
        errors = [
            f"{name} has shape {tuple(value.shape)}, not {tuple(targets[name].shape)}"
            for name, value in values.items()
            if value.shape != targets[name].shape
        ]
        if strict:
            errors += [
                f"{field_name.replace('_', ' ')} {names}"
                for field_name, names in keys._asdict().items()
                if names
            ]
        if errors:
            raise RuntimeError(
                f"cannot load the state of {type(self).__name__}: {'; '.join(errors)}"
            )
        for name, value in values.items():
            targets[name].copy_(value)
        for module, state in optional_states:
            module._set_optional_state(state)
        return keys

    def extra_repr(self) -> str:
        """Return the options to show between the parentheses of `repr`."""
        return ""

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        children = [f"({n}): {m!r}" for n, m in self._modules.items()]
        body = "\n".join(filter(None, [self.extra_repr(), *children]))
        return (
            f"{type(self).__name__}(\n{textwrap.indent(body, '  ')}\n)"
            if children
            else f"{type(self).__name__}({body})"
        )

    def type(self, dst_type: Any) -> Self:
        """Convert the parameters and buffers as `to` does.

        Args:
            dst_type: A dtype, a tensor class such as `FloatTensor`, or the name of one.

        Returns:
            This module.
        """
        like = next(self.parameters(), Tensor()).new_zeros(())
        return self.to(like.type(dst_type))

    def bfloat16(self) -> Self:
        """Cast the floating-point parameters and buffers to bfloat16, and return this module."""
        return self.to(dtypes.bfloat16)

    def half(self) -> Self:
        """Cast the floating-point parameters and buffers to float16, and return this module."""
        return self.to(dtypes.float16)

    def float(self) -> Self:
        """Cast the floating-point parameters and buffers to float32, and return this module."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """Cast the floating-point parameters and buffers to float64, and return this module."""
        return self.to(dtypes.float64)


def _is_weight(module: Module, name: str, parameter: Parameter) -> bool:
    is_row_or_column = parameter.numel() in parameter.shape
    if "bias" in name.lower() or (is_row_or_column and re.match("b(?![a-z])", name)):
        return False
    if re.search("Norm(?:ali[sz]ation)?(?![a-z])", type(module).__name__):
        return False
    return parameter.ndim >= 2 or name.lower().startswith(("w", "coef"))


def _iter_nested_members(path: str, value: Any, visited: set[int]) -> Iterator[tuple[str, Member]]:
    if isinstance(value, Module | Parameter):
        yield path, value
    elif isinstance(value, list | tuple | dict) and id(value) not in visited:
        visited.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str | int | float):
                yield from _iter_nested_members(f"{path}.{key}", item, visited)
    else:
        reject_torch_object(path, value)


def _collect_attribute_member_ids(root: Member) -> set[int]:
    member_ids = set()
    stack = [root]
    while stack:
        member = stack.pop()
        if id(member) not in member_ids:
            member_ids.add(id(member))
            if isinstance(member, Module):
                stack += [
                    v for _, v in member._get_attributes() if isinstance(v, Module | Parameter)
                ]
    return member_ids


def _remove_duplicates(named_values: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    seen_ids = set()
    for name, value in named_values:
        if id(value) not in seen_ids:
            seen_ids.add(id(value))
            yield name, value


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
