"""Philox4x64-10 (Salmon, Moraes, Dror and Shaw, 2011), as `numpy.random.Philox` runs it."""

from __future__ import annotations

import math
from typing import Any

MULTIPLIERS = (0xD2E7470EE14C6C93, 0xCA5A826395121157)
KEY_INCREMENTS = (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)
ROUND_COUNT = 10
BLOCK_BYTES = 32
WORD_MODULUS = 2**64
_LOW_32_MASK = 2**32 - 1


def count_blocks(count: int, itemsize: int) -> int:
    """Return the number of blocks, or counter increments, that `count` floats consume."""
    return -(-count * itemsize // BLOCK_BYTES)


def generate_uniform(xp: Any, key: int, counter: int, shape: tuple[int, ...], dtype: Any) -> Any:
    count = math.prod(shape)
    is_double = dtype == xp.float64
    # NumPy increments the counter before it generates a block.
    counters = xp.arange(count_blocks(count, 8 if is_double else 4), dtype=xp.uint64) + (
        counter + 1
    )
    words = xp.stack(_run_rounds(xp, counters, key), axis=-1)
    if is_double:
        fractions = xp.astype(words >> 11, dtype) * 2.0**-53
    else:
        halves = xp.stack([words & _LOW_32_MASK, words >> 32], axis=-1)
        fractions = xp.astype(halves >> 8, dtype) * 2.0**-24
    return xp.reshape(xp.reshape(fractions, (-1,))[:count], shape)


def _run_rounds(xp: Any, counters: Any, key: int) -> list[Any]:
    a = counters
    b = c = d = xp.zeros_like(counters)
    for round_index in range(ROUND_COUNT):
        key0 = (key + round_index * KEY_INCREMENTS[0]) % WORD_MODULUS
        key1 = round_index * KEY_INCREMENTS[1] % WORD_MODULUS
        a, b, c, d = (
            _multiply_high(c, MULTIPLIERS[1]) ^ b ^ key0,
            c * MULTIPLIERS[1],
            _multiply_high(a, MULTIPLIERS[0]) ^ d ^ key1,
            a * MULTIPLIERS[0],
        )
    return [a, b, c, d]


def _multiply_high(x: Any, multiplier: int) -> Any:
    """Return the upper 64 bits of the 128-bit product `x * multiplier`."""
    x_low, x_high = x & _LOW_32_MASK, x >> 32
    middle = x_high * (multiplier & _LOW_32_MASK) + ((x_low * (multiplier & _LOW_32_MASK)) >> 32)
    carry = (x_low * (multiplier >> 32) + (middle & _LOW_32_MASK)) >> 32
    return x_high * (multiplier >> 32) + (middle >> 32) + carry
