"""Invalid operands raise an error that names the cause, and leave the input unchanged."""

import operator

import numpy as np
import pytest

import anygrad
from anygrad.core.errors import ShapeError

ERROR_CASES = [
    (lambda x: x + x.T, ShapeError, r"add .* \(2, 3\) and \(3, 2\)"),
    (lambda x: x < x.T, ShapeError, r"\(2, 3\) and \(3, 2\)"),
    (lambda x: anygrad.where(x > 0, x.T, 0), ShapeError, r"\(2, 3\) and \(3, 2\)"),
    (lambda x: x @ x, ShapeError, r"\(2, 3\) and \(2, 3\)"),
    (lambda x: x.expand(2, 2, 3) @ x.T.expand(3, 3, 2), ShapeError, r"\(2, 2, 3\) and \(3, 3, 2\)"),
    (lambda x: x @ x.T.double(), TypeError, "float32 and anygrad.float64"),
    (lambda x: x.dot(x), ShapeError, "see matmul"),
    (lambda x: x[0].add_(x), ShapeError, r"cannot write a result of shape \(2, 3\)"),
    (lambda x: x.copy_(x.T), ShapeError, r"\(3, 2\) to \(2, 3\)"),
    (lambda x: x.assign(x[0]), ShapeError, r"\(3,\) to a tensor of shape \(2, 3\)"),
    (lambda x: x.view(4, -1), ShapeError, r"\(2, 3\) to \(4, -1\)"),
    (lambda x: x.T.view(6), ShapeError, "use .reshape"),
    (lambda x: x.permute(0, 0), ShapeError, "twice"),
    (lambda x: x.repeat(1, -1), ShapeError, "count >= 0"),
    (lambda x: x.split([1, 2]), ShapeError, "must sum to 2"),
    (lambda x: anygrad.cat([x, x.T]), ShapeError, r"\(2, 3\) and \(3, 2\)"),
    (lambda x: anygrad.cat([x, x[0]]), ShapeError, r"\(2, 3\) and \(3,\)"),
    (lambda x: anygrad.cat([x, x[0]], 1), ShapeError, r"\(2, 3\) and \(3,\)"),
    (lambda x: anygrad.stack([x, x.T]), ShapeError, "equal shapes"),
    (lambda x: anygrad.cat([]), ValueError, "at least one"),
    (lambda x: x.sum(2), IndexError, "dimension 2 is out of range"),
    (lambda x: x.sum(dims=0), TypeError, "'dims'"),
    (lambda x: x.max((0, 1)), TypeError, "use amax for several"),
    (lambda x: x[:0].max(), ShapeError, "empty"),
    (lambda x: x.long().mean(), TypeError, r"use .float\(\)"),
    (lambda x: x.var(unbiased=True, correction=0), TypeError, "not both"),
    (lambda x: x[2], IndexError, "index 2 .* size 2"),
    (lambda x: x[:, [0, -4]], IndexError, "index -4 .* size 3"),
    (lambda x: x[0, 0, 0], IndexError, "too many"),
    (lambda x: x[x], IndexError, r"use .long\(\)"),
    (lambda x: x[x[0] > 0], IndexError, "mask of shape"),
    (lambda x: x[::-1], ValueError, "flip"),
    (lambda x: x.gather(1, -x.long()), IndexError, "index -1 "),
    (lambda x: operator.setitem(x, [0, 2], 5), IndexError, "index 2 "),
    (lambda x: operator.setitem(x, x > 0, x[0]), ShapeError, r"\(3,\) to \(6,\)"),
    (lambda x: x.long() // 0, ZeroDivisionError, "division by zero"),
    (lambda x: x.long() ** -x.long(), ValueError, "^pow: an integer input"),
    (lambda x: -(x > 0), TypeError, "bool input"),
    (lambda x: (x > 0) - (x > 0), TypeError, "two bool operands"),
    (lambda x: x & x, TypeError, "compare the floats"),
    (lambda x: x + None, TypeError, "got None"),
    (lambda x: x + np.complex64(1), TypeError, "complex64"),
    (lambda x: bool(x), ShapeError, "exactly one element"),
    (lambda x: anygrad.zeros(-1), ShapeError, "negative size"),
    (lambda x: anygrad.zeros(2, dtype="float32"), TypeError, "anygrad.float32"),
    (lambda x: anygrad.zeros(2, require_grad=True), TypeError, "'require_grad'"),
    (lambda x: anygrad.arange(3, 0), ValueError, "start=3, end=0"),
    (lambda x: anygrad.tensor(["a"]), TypeError, "cannot make a tensor"),
    (lambda x: anygrad.tensor([1], requires_grad=True), RuntimeError, r"use .float\(\)"),
    (lambda x: x[0].tril(), ShapeError, "requires a matrix"),
    (lambda x: x.topk(4), ShapeError, "k=4 is out of range"),
    (lambda x: x.kthvalue(0), ShapeError, "k from 1 to 3"),
    (lambda x: x.quantile(1.5), ValueError, r"q in \[0, 1\]"),
    (lambda x: x.scatter_(1, x.long() + 2, 0), IndexError, "index 3 .* size 3"),
    (lambda x: x.scatter_(1, x.long(), x[:1]), ShapeError, "exceeds"),
    (lambda x: x.scatter_add_(1, x.long(), x.double()), TypeError, "got anygrad.float64"),
    (lambda x: x.scatter_reduce_(1, x.long(), x, "max"), ValueError, "reduce must be one of"),
    (lambda x: x.index_add_(0, [0], x), ShapeError, r"source of shape \(2, 3\)"),
    (lambda x: x.masked_scatter_(x > 0, x[0]), ShapeError, "only 3 values"),
    (lambda x: x.unfold(1, 4, 1), ShapeError, "spans 4"),
    (lambda x: x.unfold(1, 1, 1).zero_(), RuntimeError, r"call .clone\(\) first"),
    (lambda x: x[:, :2].diagonal().zero_(), RuntimeError, "cannot write"),
    (lambda x: x.repeat_interleave([1, -1], 0), ValueError, "repeats >= 0"),
    (
        lambda x: x.repeat_interleave([1, 1], 0, output_size=3),
        ShapeError,
        "must equal output_size=3",
    ),
    (lambda x: anygrad.einsum("ij,ij", x, x.T), ShapeError, "'i' has sizes 2 and 3"),
    (lambda x: anygrad.einsum("ijk", x), ShapeError, "do not match an operand with 2 dimensions"),
    (lambda x: anygrad.einsum("ij->k", x), ValueError, "each output subscript"),
    (lambda x: anygrad.einsum("ij,jk", x), ValueError, "requires 2 operands"),
    (lambda x: (-x).multinomial(1), ValueError, "softmax to logits"),
    (lambda x: x.multinomial(4), ValueError, "requires 4 positive"),
    (lambda x: x.inverse(), ShapeError, "square matrices"),
    (lambda x: x[:, :2].inverse(), anygrad.linalg.LinAlgError, "singular"),
    (lambda x: anygrad.linalg.solve(x[:, :2], x), anygrad.linalg.LinAlgError, "solve: singular"),
    (lambda x: anygrad.linalg.cholesky(-x[:, :2]), anygrad.linalg.LinAlgError, "positive definite"),
    (lambda x: x.requires_grad_().t_(), RuntimeError, r"use x = x.t\("),
    (lambda x: anygrad.set_rng_state(x), ValueError, "16 bytes"),
    (lambda x: anygrad.set_default_dtype(anygrad.int64), TypeError, "must be a float"),
    (lambda x: anygrad.finfo(anygrad.int64), TypeError, "use iinfo"),
]


@pytest.mark.parametrize(
    ("call", "error", "message"), ERROR_CASES, ids=[case[2] for case in ERROR_CASES]
)
def test_invalid_operand_raises_and_leaves_input_unchanged(call, error, message):
    x = anygrad.ones(2, 3)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [[1] * 3] * 2
