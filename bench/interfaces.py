"""Time inference, `fit`, the loader, per-sample gradients, save and load against PyTorch, on a CPU.

Exits with 1 if a framework fails, or if its results differ from the others'.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.frameworks import FRAMEWORKS
from bench.interface_cases import CASES
from bench.report import (
    Comparison,
    Result,
    compare_results,
    format_markdown,
    format_ratio,
    format_target,
)
from bench.run import describe_host, parse_common_options, run_jobs, write_report

INTERFACES = {name: name.partition(":")[0] for name in CASES}
MAX_FIT_OVERHEAD = 0.2
LEGEND = """\
Times are medians, in float32; for fit and the loader, a call is an epoch. Except for
`anygrad fit`, the frameworks run manual loops over their library's DataLoader; fit's overhead is
relative to the loop around anygrad's compiled step. Warm-up is the first five calls or, under fit,
the first epoch, including compilation, which every call of `fit` repeats. vmap computes per-sample
gradients. Save and load take a state_dict, in a temporary directory."""


def format_row(result: Result, comparison: Comparison) -> dict[str, str]:
    speedup, overhead = comparison.compute_speedup(result), ""
    # The target applies to the first result, which is anygrad's fastest mode.
    has_target = result is comparison.results[0] and not result.is_peer
    if result.framework == "anygrad fit" and (
        relative_speed := comparison.compute_speedup(result, "anygrad compiled")
    ):
        outcome = "met" if 1 / relative_speed - 1 <= MAX_FIT_OVERHEAD else "MISSED"
        overhead = f"{1 / relative_speed - 1:+.0%}, {outcome}"
    metric_cells = {
        "µs a call": f"{result.step_seconds * 1e6:,.1f}",
        "Over PyTorch's best": format_ratio(speedup),
        "Target": format_target(speedup, 1) if has_target else "",
        f"Overhead, at most {MAX_FIT_OVERHEAD:.0%}": overhead,
        "Warm-up, s": f"{result.sixth_step_seconds:.2f}",
    }
    return {
        "Workload": result.workload,
        "Framework": result.framework,
        **(metric_cells if result.error is None else {}),
        "Results": comparison.get_status(result),
    }


def main(arguments: list[str] | None = None) -> int:
    choices = list(dict.fromkeys(INTERFACES.values()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interfaces", nargs="+", choices=choices, default=choices)
    options = parse_common_options(parser, arguments, ["anygrad", "torch"])
    results, environment = [], describe_host()
    for library in options.libraries:
        jobs = [
            (framework, name)
            for name, case in CASES.items()
            if INTERFACES[name] in options.interfaces
            for framework, config in FRAMEWORKS.items()
            if config.library == library and config.mode in case.modes
        ]
        request = {"seconds": options.seconds}
        library_results, library_environment = run_jobs(
            "bench.interface_cases", library, jobs, request, options.timeout
        )
        results += library_results
        environment |= library_environment
    rows = [
        format_row(result, comparison)
        for comparison in compare_results(results).values()
        for result in comparison.results
    ]
    return write_report(format_markdown(environment, rows, LEGEND), results, options.output)


if __name__ == "__main__":
    sys.exit(main())
