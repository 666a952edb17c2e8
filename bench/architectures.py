"""Time random convolutional, attention and recurrent models against PyTorch eager, on a CPU.

Each seed draws other sizes, so the models show whether speed is overfitted to `run.py`'s workloads.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.architecture_families import FAMILIES
from bench.report import render_report
from bench.run import describe_host, parse_common_options, run_jobs, write_report
from bench.workloads import SpeedupTarget

TARGET = SpeedupTarget(compiled=1.5, eager=0.75)
LIBRARY_FRAMEWORKS = {"anygrad": ("anygrad compiled", "anygrad eager"), "torch": ("PyTorch eager",)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="default: 0")
    options = parse_common_options(parser, arguments, list(LIBRARY_FRAMEWORKS))
    names = [f"{family}~{seed}" for family in options.families for seed in options.seeds]
    results, environment = [], describe_host()
    request = {"backend": "numpy", "seconds": options.seconds}
    for library in options.libraries:
        jobs = [(framework, name) for framework in LIBRARY_FRAMEWORKS[library] for name in names]
        library_results, library_environment = run_jobs(
            "bench.architecture_jobs", library, jobs, request, options.timeout
        )
        results += library_results
        environment |= library_environment
    report = render_report(results, environment, dict.fromkeys(names, TARGET))
    return write_report(report, results, options.output)


if __name__ == "__main__":
    sys.exit(main())
