"""Emits the Philox counter-based random number generator."""

from __future__ import annotations

from anygrad.backend import DType, philox
from anygrad.compiler.ir.expr import Expr
from anygrad.compiler.ir.schedule import RandomFill
from anygrad_numpy.codegen.ir_builder import (
    LLVM_TYPES,
    IntOperand,
    IRBuilder,
    IRValue,
    make_literal,
)
from anygrad_numpy.codegen.kernel_builder import KernelBuilder


def emit_uniform_block(
    builder: IRBuilder, key: IRValue, counter: IRValue, block_index: IRValue, dtype: DType
) -> IRValue:
    """Return the vector of samples in block `block_index` of the stream `(key, counter)`."""
    element_type, bit_count = LLVM_TYPES[dtype.name], 8 * dtype.itemsize
    lane_count, significand_bits = 256 // bit_count, 24 if bit_count == 32 else 53

    def multiply_high_low(word: IntOperand, multiplier: int) -> tuple[IRValue, IRValue]:
        product = builder.emit_binary(
            "mul",
            builder.emit_cast("zext", builder.broadcast_operands(word)[0], "i128"),
            multiplier,
        )
        high = builder.emit_binary("lshr", product, 64)
        return builder.emit_cast("trunc", high, "i64"), builder.emit_cast("trunc", product, "i64")

    a = builder.emit_binary("add", builder.emit_binary("add", counter, block_index), 1)
    b = c = d = make_literal(0, "i64")
    for round_index in range(philox.ROUND_COUNT):
        key0, key1 = (
            round_index * increment % philox.WORD_MODULUS for increment in philox.KEY_INCREMENTS
        )
        (high_a, low_a), (high_c, low_c) = map(multiply_high_low, (a, c), philox.MULTIPLIERS)
        a = builder.emit_binary(
            "xor", builder.emit_binary("xor", high_c, b), builder.emit_binary("add", key, key0)
        )
        c = builder.emit_binary("xor", builder.emit_binary("xor", high_a, d), key1)
        b, d = low_c, low_a
    words = IRValue("poison", "i64", 4)
    for lane, word in enumerate((a, b, c, d)):
        words = builder.emit_instruction(f"insertelement {words}, {word}, i32 {lane}", "i64", 4)
    random_bits = builder.emit_instruction(
        f"bitcast {words} to <{lane_count} x i{bit_count}>", f"i{bit_count}", lane_count
    )
    significands = builder.emit_cast(
        "sitofp",
        builder.emit_binary("lshr", random_bits, bit_count - significand_bits),
        element_type,
    )
    return builder.emit_binary(
        "fmul", significands, make_literal(2.0**-significand_bits, element_type)
    )


def emit_random_fill(kernel: KernelBuilder, node: RandomFill) -> None:
    """Emit one task per Philox block. The last block may write into the buffer's padding."""
    dtype = node.out.dtype
    key, counter = (_emit_int64_operand(kernel, x) for x in (node.key, node.counter))

    def emit_block(block_index: IRValue) -> None:
        samples = emit_uniform_block(kernel, key, counter, block_index, dtype)
        kernel.emit_store(
            samples,
            kernel.get_pointer(node.out),
            kernel.emit_affine_index(0, (block_index, samples.lane_count)),
        )

    kernel.task_count = philox.count_blocks(node.out.size, dtype.itemsize)
    kernel.estimated_cycles = 40 * kernel.task_count
    kernel.emit_loop(kernel.begin, kernel.end, 1, emit_block)


def _emit_int64_operand(kernel: KernelBuilder, expr: Expr) -> IRValue:
    if expr.op == "constant":
        return make_literal(expr.data, "i64")
    return kernel.load_scalar(expr.data, "i64")
