"""Saves, restores and seeds the random number generators of a run."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from anygrad.ops import Generator, manual_seed
from anygrad.ops.random import current_generator
from anygrad.training.references import find_referenced
from anygrad.utils.data import DataLoader


class RngState:
    """The global generators of anygrad, NumPy and Python, and those of some loaders."""

    def __init__(self, loaders: Iterable[DataLoader[Any]]) -> None:
        owners = (
            owner
            for item in loaders
            for owner in (item, item.sampler, getattr(item.batch_sampler, "sampler", None))
        )
        candidates = (getattr(owner, "generator", None) for owner in owners)
        loader_generators = dict.fromkeys(
            item for item in candidates if isinstance(item, Generator)
        )
        self.generators = [current_generator.get(), *loader_generators]

    def state_dict(self) -> dict[str, Any]:
        return {
            "anygrad": [generator.get_state() for generator in self.generators],
            "numpy": np.random.get_state(legacy=False),
            "python": random.getstate(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for generator, saved in zip(self.generators, state["anygrad"], strict=True):
            generator.set_state(saved)
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        saved_state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(saved_state)


@contextmanager
def use_fixed_seeds(*owners: Any) -> Iterator[None]:
    """Seed the global generators and those that `owners` refer to, and restore them afterwards."""
    generator_types = (Generator, np.random.Generator, np.random.RandomState, random.Random)
    with RngState([]).preserve_state(), ExitStack() as stack:
        for generator in find_referenced(owners, generator_types):
            if isinstance(generator, Generator):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
            elif isinstance(generator, np.random.Generator):
                bit_generator = generator.bit_generator
                stack.callback(setattr, bit_generator, "state", bit_generator.state)
                bit_generator.state = type(bit_generator)(0).state
            elif isinstance(generator, np.random.RandomState):
                stack.callback(generator.set_state, generator.get_state(legacy=False))
                generator.seed(0)
            elif not isinstance(generator, random.SystemRandom):
                stack.callback(generator.setstate, generator.getstate())
                generator.seed(0)
        for set_seed in (manual_seed, np.random.seed, random.seed):
            set_seed(0)
        yield
