"""Seeding for reproducible trials that preserves the caller's RNG state."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import numpy as np

from anygrad.ops import manual_seed, randint
from anygrad.training.rng_state import RngState


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or if it is None draw one from the generator that `manual_seed` controls."""
    if seed is None:
        return int(randint(2**31, (), device="cpu").item())
    if not isinstance(seed, Integral) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, got {seed!r}")
    return int(seed)


def seed_generators(*key: int) -> None:
    """Seed the global generators of anygrad, NumPy and Python from `key`."""
    anygrad_seed, numpy_seed, python_seed = np.random.SeedSequence(key).generate_state(3).tolist()
    manual_seed(anygrad_seed)
    np.random.seed(numpy_seed)
    random.seed(python_seed)


@contextmanager
def use_seed(*key: int) -> Iterator[None]:
    """Seed the global generators from `key`, and restore their states on exit."""
    with RngState([]).preserve_state():
        seed_generators(*key)
        yield
