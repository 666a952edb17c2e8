"""Recurrent layers and cells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar, overload

from anygrad.backend import DeviceLike, DType, Shape
from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F, init
from anygrad.nn.functional import rnn_cells
from anygrad.nn.functional.dropouts import check_probability
from anygrad.nn.functional.fused_rnn import run_recurrent_layer
from anygrad.nn.modules.module import Module
from anygrad.nn.parameter import Parameter
from anygrad.nn.utils.rnn import PackedSequence, validate_batch_sizes
from anygrad.ops import cat, stack, zeros
from anygrad.ops.convert import Operand, convert_operand
from anygrad.ops.tensor_namespace import TensorNamespace

__all__ = ["RNNBase", "RNN", "GRU", "LSTM", "RNNCellBase", "RNNCell", "GRUCell", "LSTMCell"]

State = TypeVar("State")

_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def _get_elman_cell(nonlinearity: str) -> type[rnn_cells.Cell]:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    return rnn_cells.TanhCell if nonlinearity == "tanh" else rnn_cells.ReluCell


class _Recurrent(Module):
    _cell: type[rnn_cells.Cell]
    # `repr` omits options that have these values.
    _repr_defaults: ClassVar[dict[str, object]] = {"bias": True}
    proj_size = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        if hidden_size < 1:
            raise ValueError(f"hidden_size must be at least 1, got {hidden_size}")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _add_weights(
        self, suffix: str, layer_input_size: int, device: DeviceLike, dtype: DType | None
    ) -> list[str]:
        gate_size = self._cell.gate_count * self.hidden_size
        bias_shape = (gate_size,) if self.bias else None
        shapes: list[Shape | None] = [
            (gate_size, layer_input_size),
            (gate_size, self.proj_size or self.hidden_size),
            bias_shape,
            bias_shape,
            (self.proj_size, self.hidden_size) if self.proj_size else None,
        ]
        shape_by_name = {
            name + suffix: s for name, s in zip(_WEIGHT_NAMES, shapes, strict=True) if s
        }
        for name, shape in shape_by_name.items():
            setattr(self, name, Parameter(zeros(shape, device=device, dtype=dtype)))
        return list(shape_by_name)

    def reset_parameters(self) -> None:
        """Sample all parameters uniformly within `1 / sqrt(hidden_size)` of zero."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _validate_input(self, input: Operand, like: Tensor, allowed_ndims: Shape) -> Tensor:
        x = convert_operand(input, like)
        if x.ndim not in allowed_ndims or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} needs an input of {' or '.join(map(str, allowed_ndims))} "
                f"dimensions, the last of size {self.input_size}, got shape {tuple(x.shape)}"
            )
        return x

    def _prepare_initial_state(self, hx: Any, leading_shape: Shape, x: Tensor) -> list[Tensor]:
        """Return `hx` as a list of validated tensors, or zeros if it is None."""
        name, shapes = type(self).__name__, [(*leading_shape, self.proj_size or self.hidden_size)]
        if self._cell is rnn_cells.LstmCell:
            shapes.append((*leading_shape, self.hidden_size))
            if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
                raise TypeError(f"{name} requires hx to be a pair (h, c), got {type(hx).__name__}")
        elif isinstance(hx, tuple):
            raise TypeError(f"{name} requires hx to be one tensor, got a tuple")
        if hx is None:
            return [x.new_zeros(shape) for shape in shapes]
        state = [convert_operand(value, x) for value in (hx if len(shapes) == 2 else [hx])]
        for value, shape in zip(state, shapes, strict=True):
            if value.shape != shape:
                raise ShapeError(
                    f"{name} needs a state of shape {shape} for this input, "
                    f"got {tuple(value.shape)}; batch_first does not apply to the state"
                )
            if value.dtype is not x.dtype and x.device.type not in context.autocast.dtypes:
                raise TypeError(
                    f"{name} got a {value.dtype} state for a {x.dtype} input; use .to()"
                )
        return state

    def extra_repr(self) -> str:
        """Return the sizes and the non-default options, for `repr`."""
        options = ((name, getattr(self, name)) for name in self._repr_defaults)
        non_default_options = [
            f"{name}={value}" for name, value in options if value != self._repr_defaults[name]
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *non_default_options])


def _pack_state(state: Sequence[Tensor]) -> Any:
    return state[0] if len(state) == 1 else tuple(state)


class RNNBase(_Recurrent, Generic[State]):
    """The base class of multi-layer recurrent networks.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        num_layers: The number of stacked layers.
        bias: Whether the gates have biases.
        batch_first: Whether batched sequences are `(N, L, features)` instead of `(L, N, features)`.
        dropout: The dropout probability between layers.
        bidirectional: Whether each layer also runs in reverse time order.
        proj_size: The size that an LSTM projects its hidden state to; 0 disables the projection.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.

    Raises:
        ValueError: If a size or `dropout` is out of range.
    """

    _repr_defaults: ClassVar[dict[str, object]] = {
        "proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False, "dropout": 0,
        "bidirectional": False,
    }  # fmt: skip

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        check_probability(dropout)
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, got {num_layers}")
        if proj_size and not (self._cell is rnn_cells.LstmCell and 0 < proj_size < hidden_size):
            raise ValueError(
                "a non-zero proj_size requires an LSTM and 0 < proj_size < "
                f"hidden_size={hidden_size}, got proj_size={proj_size} for {type(self).__name__}"
            )
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        suffixes = ("", "_reverse") if bidirectional else ("",)
        output_size = len(suffixes) * (proj_size or hidden_size)
        self._weight_names = tuple(
            tuple(self._add_weights(f"_l{layer}{suffix}", layer_input_size, device, dtype))
            for layer, layer_input_size in enumerate(
                [input_size] + [output_size] * (num_layers - 1)
            )
            for suffix in suffixes
        )
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        # Referencing `vars` makes a compiled function guard the attributes that are read by
        # computed names.
        attributes = vars(self)
        return [[attributes[name] for name in names] for names in self._weight_names]

    def flatten_parameters(self) -> None:
        """Do nothing: the parameters do not need to be contiguous in memory."""

    @overload
    def forward(self, input: PackedSequence, hx: Any = None) -> tuple[PackedSequence, State]: ...
    @overload
    def forward(self, input: Operand, hx: Any = None) -> tuple[Tensor, State]: ...
    def forward(self, input: Operand, hx: Any = None) -> tuple[Any, State]:
        """Run all layers over a batch of sequences.

        Args:
            input: Shape `(L, N, input_size)`, `(N, L, input_size)` if `batch_first`, `(L,
                input_size)`, or a `PackedSequence`.
            hx: The initial state of shape `(num_layers * directions, N, features)`, without `N` if
                unbatched; a pair `(h, c)` for an LSTM. None selects zeros.

        Returns:
            The last layer's output at each time step, and the final state of each layer.

        Raises:
            ShapeError: If `input` or `hx` has an incompatible shape.
            TypeError: If `hx` has the wrong structure or dtype.
        """
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        x = self._validate_input(input, self.all_weights[0][0], (2, 3))
        is_transposed = self.batch_first and x.ndim == 3
        if is_transposed:
            x = x.transpose(0, 1)
        step_count, batch_shape = len(x), x.shape[1:-1]
        if not step_count:
            raise ShapeError(
                f"{type(self).__name__} requires at least one time step, got an input of length 0"
            )
        initial_state = self._prepare_initial_state(hx, (len(self._weight_names), *batch_shape), x)
        batch_size = math.prod(batch_shape)
        output, final_state = self._run_layers(
            x.flatten(0, -2),
            (batch_size,) * step_count,
            [value if batch_shape else value.unsqueeze(1) for value in initial_state],
        )
        output = output.unflatten(0, (step_count, *batch_shape))
        return (
            output.transpose(0, 1) if is_transposed else output,
            _pack_state([value if batch_shape else value.squeeze(1) for value in final_state]),
        )

    def _forward_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        x = self._validate_input(input.data, self.all_weights[0][0], (2,))
        batch_sizes = validate_batch_sizes(input)
        initial_state = self._prepare_initial_state(
            hx, (len(self._weight_names), batch_sizes[0]), x
        )
        sorted_indices = input.sorted_indices
        output, final_state = self._run_layers(
            x,
            batch_sizes,
            initial_state
            if sorted_indices is None
            else [value.index_select(1, sorted_indices) for value in initial_state],
        )
        if sorted_indices is not None:
            final_state = [value.index_select(1, sorted_indices.argsort()) for value in final_state]
        return input._replace(data=output), _pack_state(final_state)

    def _run_layers(
        self,
        rows: Tensor,
        batch_sizes: Shape,
        initial_state: Sequence[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        weights = self.all_weights
        final_states = []
        direction_count = 2 if self.bidirectional else 1
        for layer in range(self.num_layers):
            if layer:
                rows = F.dropout(rows, self.dropout, self.training)
            outputs = []
            for is_reversed in range(direction_count):
                index = layer * direction_count + is_reversed
                base_names = (name.rpartition("_l")[0] for name in self._weight_names[index])
                output, *final_state = run_recurrent_layer(
                    self._cell,
                    batch_sizes,
                    bool(is_reversed),
                    rows,
                    [value[index] for value in initial_state],
                    **dict(zip(base_names, weights[index], strict=True)),
                )
                outputs.append(output)
                final_states.append(final_state)
            rows = cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, [stack(values) for values in zip(*final_states, strict=True)]


class RNN(RNNBase[Tensor]):
    """An Elman network: `h = nonlinearity(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh)`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        num_layers: The number of stacked layers.
        nonlinearity: `"tanh"` or `"relu"`.
        *args: The arguments of `RNNBase`, starting at `bias`.
        **kwargs: The keyword arguments of `RNNBase`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.nonlinearity, self._cell = nonlinearity, _get_elman_cell(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class GRU(RNNBase[Tensor]):
    """Gated recurrent units. The weight rows are ordered as the reset, update and new gates.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        num_layers: The number of stacked layers.
        bias: Whether the gates have biases.
        batch_first: Whether batched sequences are `(N, L, features)` instead of `(L, N, features)`.
        dropout: The dropout probability between layers.
        bidirectional: Whether each layer also runs in reverse time order.
        proj_size: The size that an LSTM projects its hidden state to; 0 disables the projection.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _cell = rnn_cells.GruCell


class LSTM(RNNBase[tuple[Tensor, Tensor]]):
    """Long short-term memory with the state `(h, c)`.

    The weight rows are ordered as the input, forget, cell and output gates.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        num_layers: The number of stacked layers.
        bias: Whether the gates have biases.
        batch_first: Whether batched sequences are `(N, L, features)` instead of `(L, N, features)`.
        dropout: The dropout probability between layers.
        bidirectional: Whether each layer also runs in reverse time order.
        proj_size: The size that an LSTM projects its hidden state to; 0 disables the projection.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _cell = rnn_cells.LstmCell


class RNNCellBase(_Recurrent, Generic[State]):
    """The base class of modules that compute one time step of a recurrent layer.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        bias: Whether the gates have biases.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Operand, hx: Any = None) -> State:
        """Compute one time step.

        Args:
            input: Shape `(N, input_size)` or `(input_size,)`.
            hx: The state, of shape `(N, hidden_size)` or `(hidden_size,)`; a pair `(h, c)` for an
                LSTM. None selects zeros.

        Returns:
            The next state.

        Raises:
            ShapeError: If `input` or `hx` has an incompatible shape.
            TypeError: If `hx` has the wrong structure or dtype.
        """
        x = self._validate_input(input, self.weight_ih, (1, 2))
        state = self._prepare_initial_state(hx, x.shape[:-1], x)
        if is_unbatched := x.ndim == 1:
            x, state = x.unsqueeze(0), [value.unsqueeze(0) for value in state]
        next_state = self._cell.compute_next_state(
            TensorNamespace(x.backend),
            F.linear(x, self.weight_ih, self.bias_ih),
            F.linear(state[0], self.weight_hh, self.bias_hh),
            state,
        )
        return _pack_state([value.squeeze(0) if is_unbatched else value for value in next_state])


class RNNCell(RNNCellBase[Tensor]):
    """One step of `RNN`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        bias: Whether the gates have biases.
        nonlinearity: `"tanh"` or `"relu"`.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _repr_defaults: ClassVar[dict[str, object]] = {"bias": True, "nonlinearity": "tanh"}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.nonlinearity, self._cell = nonlinearity, _get_elman_cell(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(RNNCellBase[Tensor]):
    """One step of `GRU`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        bias: Whether the gates have biases.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _cell = rnn_cells.GruCell


class LSTMCell(RNNCellBase[tuple[Tensor, Tensor]]):
    """One step of `LSTM`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the hidden state.
        bias: Whether the gates have biases.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _cell = rnn_cells.LstmCell
