"""The tensor functions as methods, and their in-place variants.

Each is assigned explicitly, so that editors and type checkers can resolve it.
"""

import operator

from anygrad.ops import (
    arithmetic,
    binary_ops,
    blas,
    contraction,
    diagonals,
    distances,
    elementwise,
    indexing,
    linalg,
    logic,
    manipulation,
    random,
    reductions,
    scans,
    scatter_ops,
    shape,
    sorting,
    special,
    statistics,
    unique_ops,
    windows,
)
from anygrad.ops.mutation import make_inplace_arithmetic_method, make_inplace_method


class MethodTable:
    neg, abs, sign = elementwise.neg, elementwise.abs, elementwise.sign
    reciprocal, square, sqrt = elementwise.reciprocal, elementwise.square, elementwise.sqrt
    rsqrt, exp, expm1, log = elementwise.rsqrt, elementwise.exp, elementwise.expm1, elementwise.log
    log1p, log2, log10 = elementwise.log1p, elementwise.log2, elementwise.log10
    sin, cos, tan, asin = elementwise.sin, elementwise.cos, elementwise.tan, elementwise.asin
    acos, atan, sinh, cosh = elementwise.acos, elementwise.atan, elementwise.sinh, elementwise.cosh
    tanh, erf, sigmoid = elementwise.tanh, elementwise.erf, elementwise.sigmoid
    relu, floor, ceil = elementwise.relu, elementwise.floor, elementwise.ceil
    trunc, round, isnan = elementwise.trunc, elementwise.round, elementwise.isnan
    isinf, isfinite, asinh = elementwise.isinf, elementwise.isfinite, elementwise.asinh
    acosh, atanh, exp2 = elementwise.acosh, elementwise.atanh, elementwise.exp2
    isposinf, isneginf, signbit = elementwise.isposinf, elementwise.isneginf, elementwise.signbit
    negative, absolute, sgn = elementwise.negative, elementwise.absolute, elementwise.sgn
    fix, arcsin, arccos = elementwise.fix, elementwise.arcsin, elementwise.arccos
    arctan, arcsinh, arccosh = elementwise.arctan, elementwise.arcsinh, elementwise.arccosh
    arctanh, frac, deg2rad = elementwise.arctanh, elementwise.frac, elementwise.deg2rad
    rad2deg, sinc, logit = elementwise.rad2deg, elementwise.sinc, elementwise.logit
    nan_to_num = elementwise.nan_to_num

    erfc, erfinv, lgamma = special.erfc, special.erfinv, special.lgamma
    digamma = special.digamma

    add, sub, mul, div = arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div
    floor_divide, remainder, pow = arithmetic.floor_divide, arithmetic.remainder, arithmetic.pow
    maximum, minimum, clamp = arithmetic.maximum, arithmetic.minimum, arithmetic.clamp
    clip, clamp_min, clamp_max = arithmetic.clip, arithmetic.clamp_min, arithmetic.clamp_max
    lerp, addcmul, addcdiv = arithmetic.lerp, arithmetic.addcmul, arithmetic.addcdiv
    subtract, multiply, divide = arithmetic.subtract, arithmetic.multiply, arithmetic.divide

    true_divide, fmod, fmax = binary_ops.true_divide, binary_ops.fmod, binary_ops.fmax
    fmin = binary_ops.fmin
    atan2 = binary_ops.atan2
    arctan2 = binary_ops.arctan2
    hypot = binary_ops.hypot
    copysign, heaviside, logaddexp = binary_ops.copysign, binary_ops.heaviside, binary_ops.logaddexp
    logaddexp2, xlogy = binary_ops.logaddexp2, binary_ops.xlogy

    eq, ne, lt, le, gt, ge = logic.eq, logic.ne, logic.lt, logic.le, logic.gt, logic.ge
    bitwise_and, bitwise_or, bitwise_xor = logic.bitwise_and, logic.bitwise_or, logic.bitwise_xor
    bitwise_not, logical_and, logical_or = logic.bitwise_not, logic.logical_and, logic.logical_or
    logical_xor, logical_not, masked_fill = logic.logical_xor, logic.logical_not, logic.masked_fill
    isclose, allclose, equal = logic.isclose, logic.allclose, logic.equal
    not_equal, less, less_equal = logic.not_equal, logic.less, logic.less_equal
    greater, greater_equal = logic.greater, logic.greater_equal
    bitwise_left_shift, bitwise_right_shift = logic.bitwise_left_shift, logic.bitwise_right_shift

    sum, mean, prod, amax = reductions.sum, reductions.mean, reductions.prod, reductions.amax
    amin, max, min, argmax = reductions.amin, reductions.max, reductions.min, reductions.argmax
    argmin, any, all = reductions.argmin, reductions.any, reductions.all
    count_nonzero, var, std = reductions.count_nonzero, reductions.var, reductions.std
    norm, logsumexp, softmax = reductions.norm, reductions.logsumexp, reductions.softmax
    log_softmax, cumsum = reductions.log_softmax, reductions.cumsum

    aminmax, nansum, nanmean = statistics.aminmax, statistics.nansum, statistics.nanmean
    kthvalue, median, nanmedian = statistics.kthvalue, statistics.median, statistics.nanmedian
    mode, quantile, nanquantile = statistics.mode, statistics.quantile, statistics.nanquantile
    cov, corrcoef = statistics.cov, statistics.corrcoef

    cumprod, cummax, cummin = scans.cumprod, scans.cummax, scans.cummin
    logcumsumexp, diff = scans.logcumsumexp, scans.diff

    sort, argsort, topk, msort = sorting.sort, sorting.argsort, sorting.topk, sorting.msort

    unique, unique_consecutive = unique_ops.unique, unique_ops.unique_consecutive
    bincount, histc = unique_ops.bincount, unique_ops.histc

    dist, renorm = distances.dist, distances.renorm

    matmul, mm, bmm, mv, dot = blas.matmul, blas.mm, blas.bmm, blas.mv, blas.dot
    outer, vdot, ger, addmm = blas.outer, blas.vdot, blas.ger, blas.addmm
    addmv, addr, baddbmm, addbmm = blas.addmv, blas.addr, blas.baddbmm, blas.addbmm
    kron, cross = blas.kron, blas.cross

    inner = contraction.inner

    inverse, pinverse, det = linalg.inverse, linalg.pinverse, linalg.det
    slogdet, logdet, matrix_power = linalg.slogdet, linalg.logdet, linalg.matrix_power
    matrix_exp, cholesky_solve = linalg.matrix_exp, linalg.cholesky_solve
    cholesky_inverse = linalg.cholesky_inverse

    tril, triu, diagonal, diag = diagonals.tril, diagonals.triu, diagonals.diagonal, diagonals.diag
    diag_embed, diagflat, trace = diagonals.diag_embed, diagonals.diagflat, diagonals.trace

    reshape, flatten, unflatten = shape.reshape, shape.flatten, shape.unflatten
    squeeze, unsqueeze, permute = shape.squeeze, shape.unsqueeze, shape.permute
    transpose, t, movedim = shape.transpose, shape.t, shape.movedim
    broadcast_to, narrow, select = shape.broadcast_to, shape.narrow, shape.select
    split, chunk, unbind, flip = shape.split, shape.chunk, shape.unbind, shape.flip
    tile, swapaxes, swapdims, moveaxis = shape.tile, shape.swapaxes, shape.swapdims, shape.moveaxis
    view, expand, repeat, contiguous = shape.view, shape.expand, shape.repeat, shape.contiguous

    unfold = windows.unfold

    repeat_interleave = manipulation.repeat_interleave
    ravel = manipulation.ravel
    take = manipulation.take
    roll, fliplr, flipud = manipulation.roll, manipulation.fliplr, manipulation.flipud
    rot90, tensor_split, hsplit = manipulation.rot90, manipulation.tensor_split, manipulation.hsplit
    vsplit, dsplit = manipulation.vsplit, manipulation.dsplit

    gather, index_select = indexing.gather, indexing.index_select
    masked_select, nonzero = indexing.masked_select, indexing.nonzero
    take_along_dim, argwhere = indexing.take_along_dim, indexing.argwhere

    scatter, scatter_add = scatter_ops.scatter, scatter_ops.scatter_add
    index_add, scatter_reduce = scatter_ops.index_add, scatter_ops.scatter_reduce
    index_copy, index_fill = scatter_ops.index_copy, scatter_ops.index_fill
    index_put, masked_scatter = scatter_ops.index_put, scatter_ops.masked_scatter

    bernoulli, multinomial = random.bernoulli, random.multinomial

    neg_ = make_inplace_method(neg)
    abs_ = make_inplace_method(abs)
    sign_ = make_inplace_method(sign)
    reciprocal_ = make_inplace_method(reciprocal)
    square_ = make_inplace_method(square)
    sqrt_ = make_inplace_method(sqrt)
    rsqrt_ = make_inplace_method(rsqrt)
    exp_ = make_inplace_method(exp)
    expm1_ = make_inplace_method(expm1)
    log_ = make_inplace_method(log)
    log1p_ = make_inplace_method(log1p)
    log2_ = make_inplace_method(log2)
    log10_ = make_inplace_method(log10)
    sin_ = make_inplace_method(sin)
    cos_ = make_inplace_method(cos)
    tan_ = make_inplace_method(tan)
    asin_ = make_inplace_method(asin)
    acos_ = make_inplace_method(acos)
    atan_ = make_inplace_method(atan)
    sinh_ = make_inplace_method(sinh)
    cosh_ = make_inplace_method(cosh)
    tanh_ = make_inplace_method(tanh)
    erf_ = make_inplace_method(erf)
    sigmoid_ = make_inplace_method(sigmoid)
    relu_ = make_inplace_method(relu, saves_input=False)
    floor_ = make_inplace_method(floor)
    ceil_ = make_inplace_method(ceil)
    trunc_ = make_inplace_method(trunc)
    round_ = make_inplace_method(round)
    asinh_ = make_inplace_method(asinh)
    acosh_ = make_inplace_method(acosh)
    atanh_ = make_inplace_method(atanh)
    exp2_ = make_inplace_method(exp2)
    frac_ = make_inplace_method(frac)
    sinc_ = make_inplace_method(sinc)
    logit_ = make_inplace_method(logit)
    nan_to_num_ = make_inplace_method(nan_to_num)
    erfc_ = make_inplace_method(erfc)
    erfinv_ = make_inplace_method(erfinv)
    lgamma_ = make_inplace_method(lgamma)
    digamma_ = make_inplace_method(digamma)
    add_ = make_inplace_arithmetic_method(add, operator.iadd, saves_input=False)
    sub_ = make_inplace_arithmetic_method(sub, operator.isub, saves_input=False)
    mul_ = make_inplace_arithmetic_method(mul, operator.imul)
    div_ = make_inplace_method(div)
    floor_divide_ = make_inplace_method(floor_divide)
    remainder_ = make_inplace_method(remainder)
    pow_ = make_inplace_method(pow)
    clamp_ = make_inplace_method(clamp)
    clip_ = make_inplace_method(clip)
    clamp_min_ = make_inplace_method(clamp_min)
    clamp_max_ = make_inplace_method(clamp_max)
    lerp_ = make_inplace_method(lerp)
    addcmul_ = make_inplace_method(addcmul)
    addcdiv_ = make_inplace_method(addcdiv)
    true_divide_ = make_inplace_method(true_divide)
    fmod_ = make_inplace_method(fmod)
    atan2_ = make_inplace_method(atan2)
    hypot_ = make_inplace_method(hypot)
    copysign_ = make_inplace_method(copysign)
    xlogy_ = make_inplace_method(xlogy)
    eq_ = make_inplace_method(eq)
    ne_ = make_inplace_method(ne)
    lt_ = make_inplace_method(lt)
    le_ = make_inplace_method(le)
    gt_ = make_inplace_method(gt)
    ge_ = make_inplace_method(ge)
    bitwise_and_ = make_inplace_method(bitwise_and)
    bitwise_or_ = make_inplace_method(bitwise_or)
    bitwise_xor_ = make_inplace_method(bitwise_xor)
    bitwise_not_ = make_inplace_method(bitwise_not)
    logical_and_ = make_inplace_method(logical_and)
    logical_or_ = make_inplace_method(logical_or)
    logical_xor_ = make_inplace_method(logical_xor)
    logical_not_ = make_inplace_method(logical_not)
    masked_fill_ = make_inplace_method(masked_fill)
    bitwise_left_shift_ = make_inplace_method(bitwise_left_shift)
    bitwise_right_shift_ = make_inplace_method(bitwise_right_shift)
    cumsum_ = make_inplace_method(cumsum)
    cumprod_ = make_inplace_method(cumprod)
    renorm_ = make_inplace_method(renorm)
    addmm_ = make_inplace_method(addmm)
    addmv_ = make_inplace_method(addmv)
    addr_ = make_inplace_method(addr)
    baddbmm_ = make_inplace_method(baddbmm)
    addbmm_ = make_inplace_method(addbmm)
    tril_ = make_inplace_method(tril)
    triu_ = make_inplace_method(triu)
    scatter_ = make_inplace_method(scatter)
    scatter_add_ = make_inplace_method(scatter_add)
    index_add_ = make_inplace_method(index_add)
    scatter_reduce_ = make_inplace_method(scatter_reduce)
    index_copy_ = make_inplace_method(index_copy)
    index_fill_ = make_inplace_method(index_fill)
    index_put_ = make_inplace_method(index_put)
    masked_scatter_ = make_inplace_method(masked_scatter)


_INPLACE_DOCSTRING = """Apply `{name}` in place.

Args:
    *args, **kwargs: The arguments of `{name}` after `input`, if any.

Returns:
    This tensor.

Raises:
    ShapeError: If the result does not have this tensor's shape.
    TypeError: If the result's dtype is of a higher kind (bool, integer, float) than this tensor's.
    RuntimeError: If grad mode is enabled and this tensor is a leaf that requires a gradient, or a
        view of one.
"""


def _set_inplace_docstrings() -> None:
    """Document the in-place methods here, because `make_inplace_method` is also on hot paths."""
    for name, method in vars(MethodTable).items():
        if name.endswith("_") and not name.startswith("_"):
            method.__doc__ = _INPLACE_DOCSTRING.format(name=name.removesuffix("_"))


_set_inplace_docstrings()
