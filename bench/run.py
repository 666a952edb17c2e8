"""Time anygrad's training steps against PyTorch's and JAX's, and print a Markdown report.

Exits with 1 if a framework fails, or if its losses differ from the others'. A missed target
is reported in the table, and does not affect the exit status.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.frameworks import FRAMEWORKS, LIBRARIES
from bench.random_models import describe_workload, sample_workloads
from bench.report import Result, do_results_match, render_report
from bench.workloads import TARGETS, WORKLOADS, Workload

DEFAULT_SECONDS = {"numpy": 1.0, "cupy": 0.2}
DEFAULT_TIMEOUT = {"numpy": 1200.0, "cupy": 600.0}
PEER_ENVIRONMENT = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_CUDAGRAPH_OR_ERROR": "1",  # Otherwise reduce-overhead may skip CUDA graphs.
}


def make_child_environment() -> dict[str, str]:
    """Return an environment that imports this checkout and lets OpenBLAS select its kernel."""
    root = Path(__file__).resolve().parents[1]
    paths = [str(root), str(root / "backends"), os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        **PEER_ENVIRONMENT,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        environment.pop(name, None)
    return environment


def run_library(
    library: str, backend: str, workloads: Mapping[str, Workload], seconds: float, timeout: float
) -> tuple[list[Result], dict[str, str]]:
    """Return one library's results and a description of its environment."""
    jobs = [
        (name, workload)
        for name, config in FRAMEWORKS.items()
        if config.library == library and backend in config.backends
        for workload in workloads
    ]
    return run_workloads(library, backend, jobs, workloads, seconds, timeout)


def run_workloads(
    library: str,
    backend: str,
    jobs: list[tuple[str, str]],
    workloads: Mapping[str, Workload],
    seconds: float,
    timeout: float,
) -> tuple[list[Result], dict[str, str]]:
    fields = {name: asdict(workload) for name, workload in workloads.items()}
    request = {"backend": backend, "workloads": fields, "seconds": seconds}
    return run_jobs("bench.measure", library, jobs, request, timeout)


def run_jobs(
    module: str, library: str, jobs: list[tuple[str, str]], request: dict[str, Any], timeout: float
) -> tuple[list[Result], dict[str, str]]:
    """Run `jobs` in a subprocess of `module`. After a crash, restart it for the remaining jobs."""
    results: list[Result] = []
    environment: dict[str, str] = {}
    deadline = monotonic() + timeout
    while pending_jobs := jobs[len(results) :]:
        process_request = request | {"library_name": library, "jobs": pending_jobs}
        records, status = _run_process(module, process_request, deadline - monotonic())
        if records:
            environment = records[0]
            results += [Result(**record) for record in records[1:]]
        unfinished = jobs[len(results) :]
        if status is None:
            results += [Result(*job, error=f"exceeded --timeout {timeout:g}") for job in unfinished]
        elif not records:
            results += [Result(*job, error=f"{library} failed to start") for job in unfinished]
        elif len(records) == 1:
            # Attribute a crash only to a process's first job: an earlier job may have corrupted
            # the GPU context.
            results.append(
                Result(*pending_jobs[0], error=f"the process exited with status {status}")
            )
    return results, environment


def _run_process(
    module: str, request: dict[str, Any], timeout: float
) -> tuple[list[Any], int | None]:
    """Return the records that `module` wrote, and its exit status or None on timeout."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "results.jsonl")
        path.touch()
        try:
            status = subprocess.run(
                [sys.executable, "-m", module],
                input=json.dumps(request | {"path": str(path)}).encode(),
                env=make_child_environment() | {"ANYGRAD_CACHE_DIR": directory},
                stdout=2,
                timeout=timeout,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        *complete_lines, _ = path.read_text().split("\n")
    return [json.loads(line) for line in complete_lines], status


def describe_host() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    model_match = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return {
        "CPU": f"{model_match[1] if model_match else platform.machine()}, {core_count} cores",
        "Python": f"{platform.python_version()} on {platform.system()}",
    }


def get_default_workloads(backend: str) -> list[str]:
    if backend == "cupy":
        return [name for name in WORKLOADS if not name.endswith("-cpu")]
    return [name for name, workload in WORKLOADS.items() if workload.runs_on_cpu]


def parse_common_options(
    parser: argparse.ArgumentParser, arguments: list[str] | None, libraries: list[str]
) -> argparse.Namespace:
    """Add the options common to all commands, then parse and check them."""
    installed = [name for name in libraries if name == "anygrad" or find_spec(name)]
    add_argument = parser.add_argument
    add_argument(
        "--libraries", nargs="+", choices=libraries, default=installed, help="default: installed"
    )
    add_argument(
        "--output", type=parse_output_path, metavar="FILE", help="also write the report to FILE"
    )
    add_argument(
        "--seconds", type=float, help=f"measurement time per row; default: {DEFAULT_SECONDS}"
    )
    add_argument(
        "--timeout",
        type=float,
        help=f"seconds for each library or scaled model; default: {DEFAULT_TIMEOUT}",
    )
    options = parser.parse_args(arguments)
    backend = getattr(options, "backend", "numpy")
    options.seconds = DEFAULT_SECONDS[backend] if options.seconds is None else options.seconds
    options.timeout = DEFAULT_TIMEOUT[backend] if options.timeout is None else options.timeout
    if not (0 <= options.seconds < options.timeout < math.inf):
        parser.error(
            "expected 0 <= --seconds < --timeout < inf, "
            f"got --seconds {options.seconds:g} and --timeout {options.timeout:g}"
        )
    if missing := [name for name in options.libraries if name not in installed]:
        parser.error(
            f"--libraries includes {', '.join(missing)}, which cannot be imported; "
            "install or omit each"
        )
    options.libraries = [name for name in libraries if name in options.libraries]
    return options


def parse_output_path(text: str) -> Path:
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"must be a file path in an existing directory, got {text}"
        )
    return path


def write_report(report: str, results: list[Result], output: Path | None) -> int:
    """Print and save the report, and return the exit status."""
    print(report, end="")
    if output:
        output.write_text(report, encoding="utf-8")
    return 0 if do_results_match(results) else 1


def _parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--backend",
        choices=DEFAULT_SECONDS,
        default="numpy",
        help="with cupy, the peers use the GPU too",
    )
    add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, help="default: all enabled for the backend"
    )
    add_argument(
        "--random", type=int, metavar="N", help="replace each workload with N random variants"
    )
    add_argument("--seed", type=int, metavar="S", help="for --random; default: 0")
    add_argument(
        "--chart",
        type=parse_output_path,
        metavar="FILE",
        help="plot the speed-ups: .svg, .png, .pdf",
    )
    options = parse_common_options(parser, arguments, list(LIBRARIES))
    if options.random is None and options.seed is not None:
        parser.error(f"--seed {options.seed} requires --random; add --random N, or omit --seed")
    if options.random is not None and options.random < 1:
        parser.error(f"--random must be at least 1, got {options.random}")
    if options.random and (without_targets := set(options.workloads or ()) - set(TARGETS)):
        parser.error(
            f"--random requires workloads with targets, got {', '.join(sorted(without_targets))}"
        )
    if options.chart and options.chart.suffix not in (".svg", ".png", ".pdf"):
        parser.error(f"--chart must end in .svg, .png or .pdf, got {options.chart}")
    if options.chart and not find_spec("matplotlib"):
        parser.error("--chart requires matplotlib; run `pip install matplotlib`")
    if options.chart and not {"anygrad"} < set(options.libraries):
        parser.error(f"--chart requires anygrad and a peer in --libraries, got {options.libraries}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = _parse_options(arguments)
    results, environment = [], {"Backend": options.backend, **describe_host()}
    names = options.workloads or get_default_workloads(options.backend)
    workloads, targets, variant_descriptions = (
        {name: WORKLOADS[name] for name in names},
        TARGETS,
        {},
    )
    if options.random:
        workloads, targets = sample_workloads(
            options.workloads or TARGETS, options.random, options.seed or 0
        )
        variant_descriptions = {
            name: describe_workload(workload) for name, workload in workloads.items()
        }
    if options.backend != "numpy":
        targets = {}
    for library in options.libraries:
        library_results, library_environment = run_library(
            library, options.backend, workloads, options.seconds, options.timeout
        )
        results += library_results
        environment |= library_environment
    status = write_report(
        render_report(results, environment | variant_descriptions, targets), results, options.output
    )
    if options.chart:
        from bench.chart import draw_chart

        draw_chart(results, targets, environment.get("GPU", environment["CPU"])).savefig(
            options.chart, dpi=150
        )
    return status


if __name__ == "__main__":
    sys.exit(main())
