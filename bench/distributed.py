"""Measure rows/s on two single-threaded ranks and on one, against PyTorch DDP (gloo, loopback)."""

from __future__ import annotations

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.models import build_model, get_loss_function
from bench.report import format_markdown, format_ratio, format_target
from bench.run import describe_host, make_child_environment
from bench.workloads import WORKLOADS

TARGET_SPEEDUP, WARMUP_STEP_COUNT = 1.7, 6
FRAMEWORKS = ("anygrad compiled", "anygrad eager", "torch eager")
LEGEND = """\
The model is {workload}, with {rows} rows on each rank. One rank trains the unwrapped model, and two
the DDP wrapper. Each figure is the median of {rounds} interleaved launches of {steps} steps each.
Loss is rank 0's after the last step, and should be the same in every row."""


def run_worker(options: argparse.Namespace) -> None:
    """Train on one rank. Rank 0 prints its seconds per step and its final loss."""
    name, mode = options.worker.split()
    library, dist = map(importlib.import_module, (name, f"{name}.distributed"))
    if name == "torch":
        rank = int(os.environ["PMI_RANK"] if "PMI_RANK" in os.environ else os.environ["PMIX_RANK"])
        dist.init_process_group("gloo", options.store, rank=rank, world_size=options.ranks)
    else:
        dist.init_process_group()
    workload = replace(WORKLOADS[options.workload], batch_size=options.rows)
    model, compute_loss = build_model(library, workload), get_loss_function(library, workload)
    for parameter, value in zip(model.parameters(), workload.make_parameters(), strict=True):
        parameter.data.copy_(library.tensor(value))
    if options.ranks > 1:
        model = library.nn.parallel.DistributedDataParallel(model)
    optimizer = getattr(library.optim, workload.optimizer)(model.parameters(), lr=workload.lr)
    batches = [tuple(map(library.tensor, batch)) for batch in workload.make_batches()]

    def run_step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = compute_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    train_step = library.compile(run_step, fullgraph=True) if mode == "compiled" else run_step
    for step_index in range(WARMUP_STEP_COUNT + options.steps):
        if step_index == WARMUP_STEP_COUNT:
            dist.barrier()
            start = time.perf_counter()
        loss = train_step(*batches[(step_index + dist.get_rank()) % len(batches)])
    dist.barrier()
    if dist.get_rank() == 0:
        print(json.dumps([(time.perf_counter() - start) / options.steps, loss.item()]))
    dist.destroy_process_group()


def launch_ranks(framework: str, world_size: int, arguments: list[str]) -> tuple[float, float]:
    thread_limits = dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
    )
    environment = make_child_environment() | thread_limits | {"GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as directory:
        command = ["mpiexec", "-n", str(world_size), sys.executable, __file__, *arguments]
        command += ["--worker", framework, "--ranks", str(world_size)]
        command += ["--store", Path(directory, "store").as_uri()]
        output = subprocess.check_output(command, env=environment, timeout=900)
    seconds, loss = json.loads(output)
    return seconds, loss


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="wide")
    parser.add_argument("--rows", type=int, default=512, help="batch size per rank")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--contenders", dest="frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS
    )
    for name, option_type in [("--worker", str), ("--ranks", int), ("--store", str)]:
        parser.add_argument(name, type=option_type, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.worker:
        run_worker(options)
        return 0
    rows, losses = [], []
    for framework in options.frameworks:
        if framework.startswith("torch") and find_spec("torch") is None:
            continue
        rounds = [
            [launch_ranks(framework, n, arguments) for n in (1, 2)] for _ in range(options.rounds)
        ]
        one_rank_throughput, two_rank_throughput = (
            n * options.rows / statistics.median(pair[n - 1][0] for pair in rounds) for n in (1, 2)
        )
        losses.append(rounds[0][1][1])
        rows.append(
            {
                "Library": framework,
                "Rows/s, one rank": f"{one_rank_throughput:,.0f}",
                "Rows/s, two ranks": f"{two_rank_throughput:,.0f}",
                "Speed-up": format_ratio(two_rank_throughput / one_rank_throughput),
                "Target": ""
                if framework.startswith("torch")
                else format_target(two_rank_throughput / one_rank_throughput, TARGET_SPEEDUP),
                "Loss": f"{losses[-1]:.4f}",
            }
        )
    print(format_markdown(describe_host(), rows, LEGEND.format_map(vars(options))))
    return not all(math.isclose(loss, losses[0], rel_tol=1e-2, abs_tol=1e-4) for loss in losses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
