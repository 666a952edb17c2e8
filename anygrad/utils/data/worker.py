"""Deterministic batch prefetching.

A single thread runs all fetch jobs in order, so a dataset need not be thread-safe.
"""

from __future__ import annotations

import random
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from anygrad import ops
from anygrad.backend import resolve_backend, use_backend
from anygrad.core.grad_mode import is_grad_enabled, set_grad_enabled
from anygrad.ops.random import current_generator

Job: TypeAlias = Callable[[], Any]
END_OF_DATA = object()
"""The sentinel that a job returns instead of a batch when the dataset is exhausted."""

THREAD_NAME = "anygrad-loader"
_current_worker: ContextVar[WorkerInfo | None] = ContextVar("worker", default=None)


def get_worker_info() -> WorkerInfo | None:
    """Return the `WorkerInfo` of the worker that is reading the dataset, or None outside one."""
    return _current_worker.get()


class WorkerInfo:
    """A loader's single worker. A dataset sharded by `id` and `num_workers` yields all examples."""

    id, num_workers = 0, 1

    def __init__(
        self,
        dataset: Any,
        generator: ops.Generator | None,
        init_fn: Callable[[int], object] | None,
    ) -> None:
        self.dataset, self._generator = dataset, generator
        self._rng_states: tuple[Any, ...] | None = None
        if init_fn is not None:
            # `init_fn` assumes a separate process, so its seeding must not affect the caller.
            seed, self._rng_states = self.seed, _get_rng_states()
            with self._activate_worker(), self._use_worker_rng():
                for set_seed in (ops.manual_seed, random.seed, np.random.seed):
                    set_seed(seed)
                init_fn(self.id)

    @cached_property
    def seed(self) -> int:
        """The worker's seed, drawn from the loader's generator on first access."""
        return int(ops.randint(2**32, (), generator=self._generator, device="cpu"))

    @contextmanager
    def _activate_worker(self) -> Iterator[None]:
        token = _current_worker.set(self)
        try:
            yield
        finally:
            _current_worker.reset(token)

    @contextmanager
    def _use_worker_rng(self) -> Iterator[None]:
        outer = self._rng_states and _swap_rng_states(self._rng_states)
        try:
            yield
        finally:
            self._rng_states = outer and _swap_rng_states(outer)

    def run_jobs(self, jobs: Iterator[Job], prefetch_count: int) -> Generator[Any]:
        """Yield the result of each of `jobs`, until one returns `END_OF_DATA`.

        A thread runs `prefetch_count` jobs in advance, unless it could race on a global RNG.
        """
        for job_index, job in enumerate(jobs):
            with self._activate_worker(), self._use_worker_rng():
                rng_states = _get_rng_states() if job_index == 0 else None
                batch = job()
                # A job that uses a global RNG would race with the caller if it ran in a thread.
                can_prefetch = job_index == 0 and _get_rng_states() == rng_states
            if batch is END_OF_DATA:
                return
            # Python's and NumPy's RNGs are not thread-local, so check the caller's use of them too.
            rng_states = _get_rng_states()[1:] if can_prefetch else None
            yield batch
            if can_prefetch and _get_rng_states()[1:] == rng_states:
                yield from self._prefetch_batches(jobs, prefetch_count)
                return

    def _prefetch_batches(self, jobs: Iterator[Job], prefetch_count: int) -> Iterator[Any]:
        from concurrent.futures import Future, ThreadPoolExecutor

        # Seed without advancing the default generator, so the caller's sequence is the same as
        # with `num_workers=0`.
        default_state = repr(dict(ops.default_generator.state))
        generator = ops.Generator().manual_seed(random.Random(default_state).getrandbits(63))

        def run_job(job: Job, device: str, grad_enabled: bool) -> Any:
            with use_backend(device), set_grad_enabled(grad_enabled), self._activate_worker():
                return job()

        pool = ThreadPoolExecutor(1, THREAD_NAME, current_generator.set, (generator,))
        pending: deque[Future[Any]] = deque()

        def fill_queue() -> None:
            modes = str(resolve_backend(None).device), is_grad_enabled()
            pending.extend(
                pool.submit(run_job, job, *modes)
                for job in islice(jobs, prefetch_count - len(pending))
            )

        try:
            fill_queue()
            while pending and (batch := pending.popleft().result()) is not END_OF_DATA:
                fill_queue()
                yield batch
        finally:
            # Queued jobs complete, so that an abandoned iterator reads a deterministic amount.
            # The garbage collector may close it on the worker thread, which cannot join itself.
            pool.shutdown(wait=not threading.current_thread().name.startswith(THREAD_NAME))
            if generator.state["counter"]:
                ops.rand((), device="cpu")  # Gives the next epoch a different seed.


def _get_rng_states() -> tuple[Any, ...]:
    """Return the states of the global RNGs of anygrad, Python and NumPy."""
    name, key, *rest = np.random.get_state()
    numpy_state = name, np.asarray(key).tolist(), *rest
    return dict(ops.default_generator.state), random.getstate(), numpy_state


def _swap_rng_states(states: tuple[Any, ...]) -> tuple[Any, ...]:
    previous = _get_rng_states()
    ops.default_generator.state.update(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])
    return previous
