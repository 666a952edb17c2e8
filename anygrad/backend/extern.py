"""Descriptions of the composite ops that a backend may run in a kernel of its own."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple


class TensorSpec(NamedTuple):
    """An array's layout. `strides` count elements, and are 0 on an axis of size 1."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class ConvolutionOptions(NamedTuple):
    """The geometry of a convolution, with one entry for each spatial axis.

    A negative `padding_after` crops the input.
    """

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding_before: tuple[int, ...]
    padding_after: tuple[int, ...]
    groups: int


class AttentionOptions(NamedTuple):
    scale: float
    is_causal: bool
    has_mask: bool = False
    dropout_p: float = 0.0
    is_compiled: bool = False  # Whether the decomposition would be fused, which makes it cheaper.


class ExternOp(NamedTuple):
    """A composite op, for `Namespace.supports_extern` and `Namespace.extern`.

    | `name` | Operands | Results |
    |---|---|---|
    | `convolution` | input, weight | output |
    | `convolution_input_grad` | output grad, weight | input grad |
    | `convolution_weight_grad` | output grad, input | weight grad |
    | `attention` | query, key, value | output, statistics of the scores |
    | `attention_backward` | query, key, value, output, output grad, statistics | three grads |

    `extern_rnn.py` describes the recurrent ops, and `fused_pooling.py` the pooling ops. A
    backend declines every name that it does not know.

    Convolutions have the shapes `(N, *sizes, C)` and `(out, *kernel, C / groups)`.

    Attention has `(*batch, length, head_size)`. The key and the value have the query's batch
    shape, except that its last size, the head count, may be a divisor of the query's. The
    statistics of 16-bit operands are the float32 logsumexp, of shape `(*batch, length)`. Otherwise
    they are each row's maximum and the reciprocal of its sum, of shape `(*batch, length, 2)`: next
    to a mask of -1e9, a logsumexp would round the sum away. With `has_mask`, a boolean or additive
    mask that broadcasts to the scores follows the other operands. With `dropout_p`, the Philox key
    and counter come last, as int64 arrays of shape `()`.
    """

    name: str
    options: tuple[Hashable, ...]  # A named tuple, such as `ConvolutionOptions`.
    result_shapes: tuple[tuple[int, ...], ...]
