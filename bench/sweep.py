"""Time a sweep over weight decay through `sweep`, and as a loop in PyTorch on dense and CSR rows.

Every framework, in a separate process, trains `DynamicFFN(1, words, width, 1)` with Adam from the
same weights on the same split, and validates after each epoch. The time includes compiling.
Each ratio is over PyTorch's fastest variant for that input format.
Exits with 1 if a framework fails, or if its minimum validation losses differ from the others'.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from scipy import sparse

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.memory import PeakMemoryTracker
from bench.models import build_model, get_loss_function
from bench.run import describe_host, make_child_environment
from bench.workloads import WORKLOADS, Workload

TRAINING_FRACTION = 0.6
# The libraries shuffle differently, so their losses match only approximately.
LOSS_TOLERANCE = 0.03
TARGETS = {"PyTorch dense": 5, "PyTorch CSR": 2}

Search = Callable[[list[float], int], list[float]]
"""Maps the weight decays and the epoch count to each decay's minimum validation loss."""


def load_dataset(workload: Workload, path: Path | None) -> tuple[Any, Any]:
    """Return shuffled CSR rows and labels: IMDB's training set, or synthetic if `path` is None."""
    rng, vocabulary_size = np.random.default_rng(0), workload.widths[0]
    if path is None:
        columns = rng.integers(
            vocabulary_size,
            size=(workload.row_count, math.ceil(vocabulary_size * workload.density)),
        )
        row_offsets = np.arange(workload.row_count + 1) * columns.shape[1]
        csr_arrays = np.ones(columns.size, np.float32), columns.ravel(), row_offsets
        x = sparse.csr_array(csr_arrays, (workload.row_count, vocabulary_size))
        x.sum_duplicates()
        return x, (x @ rng.standard_normal((vocabulary_size, 1)) > 0).astype(np.float32)
    import anygrad

    rows, labels = anygrad.datasets.imdb(path, vocabulary_size, sparse=True).train.tensors
    csr_arrays = (
        array.numpy() for array in (rows.values(), rows.col_indices(), rows.crow_indices())
    )
    order = rng.permutation(len(rows))[: workload.row_count]
    return sparse.csr_array(tuple(csr_arrays), rows.shape)[order], labels.numpy()[order]


def build_initialized_model(library: Any, workload: Workload, values: list[Any]) -> Any:
    model = build_model(library, workload)
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.detach().copy_(library.from_numpy(value))
    return model


def make_parameter_groups(model: Any, decay: float) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim == 1]},
    ]


def make_anygrad_search(workload: Workload, splits: list[tuple[Any, Any]], mode: str) -> Search:
    import anygrad
    from anygrad.tuning import sweep

    training, validation = ((x.toarray() if mode == "dense" else x, y) for x, y in splits)
    loss_fn, values = get_loss_function(anygrad, workload), workload.make_parameters()

    def build_trial(decay: float) -> tuple[Any, Any]:
        model = build_initialized_model(anygrad, workload, values)
        return model, anygrad.optim.Adam(make_parameter_groups(model, decay), workload.lr)

    def run_search(decays: list[float], epochs: int) -> list[float]:
        result = sweep(
            build_trial,
            loss_fn,
            training,
            {"decay": decays},
            validation_data=validation,
            epochs=epochs,
            batch_size=workload.batch_size,
            refit=False,
            seed=0,
            progress=False,
        )
        return [min(trials[0].history["val_loss"]) for trials in result.trials]

    return run_search


def make_torch_search(workload: Workload, splits: list[tuple[Any, Any]], mode: str) -> Search:
    import torch
    import torch._dynamo  # Otherwise the first optimizer would import it in the timed region.

    # Weight decay drives unused weights to subnormals, which are slow unless flushed.
    torch.set_flush_denormal(True)
    is_dense = mode == "dense"
    warnings.filterwarnings("ignore", "Sparse ")
    loss_fn, values = get_loss_function(torch, workload), workload.make_parameters()

    def to_torch_csr(x: Any) -> Any:
        csr_arrays = (x.indptr.astype(np.int32), x.indices.astype(np.int32), x.data)
        return torch.sparse_csr_tensor(*map(torch.from_numpy, csr_arrays), x.shape)

    class SparseMatmul(torch.autograd.Function):
        """A sparse matmul whose backward transposes with SciPy instead of PyTorch."""

        @staticmethod
        def forward(context: Any, weight: Any, x: Any) -> Any:
            context.x = x
            return to_torch_csr(x) @ weight

        @staticmethod
        def backward(context: Any, grad: Any) -> Any:
            return to_torch_csr(context.x.T.tocsr()) @ grad, None

    sparse_matmul = (
        SparseMatmul.apply if mode == "transposed" else lambda weight, x: to_torch_csr(x) @ weight
    )
    (x, y), (validation_x, validation_y) = (
        (torch.from_numpy(x.toarray()) if is_dense else x, torch.from_numpy(y)) for x, y in splits
    )
    validation_x = validation_x if is_dense else to_torch_csr(validation_x)

    def run_trial(decay: float, epochs: int) -> float:
        torch.manual_seed(0)
        model = build_initialized_model(torch, workload, values)
        first_layer, later_layers, min_loss = model[0], model[1:], math.inf
        if not is_dense:  # Transpose, so that each non-zero reads a contiguous weight row.
            first_layer.weight = torch.nn.Parameter(first_layer.weight.detach().T.contiguous())
        optimizer = torch.optim.Adam(make_parameter_groups(model, decay), workload.lr, fused=True)
        for _ in range(epochs):
            for row_indices in torch.randperm(len(y)).split(workload.batch_size):
                if is_dense:
                    output = model(x.index_select(0, row_indices))
                else:
                    output = later_layers(
                        sparse_matmul(first_layer.weight, x[row_indices.numpy()]) + first_layer.bias
                    )
                optimizer.zero_grad()
                loss_fn(output, y[row_indices]).backward()
                optimizer.step()
            with torch.no_grad():
                output = (
                    model(validation_x)
                    if is_dense
                    else later_layers(validation_x @ first_layer.weight + first_layer.bias)
                )
                min_loss = min(min_loss, loss_fn(output, validation_y).item())
        return min_loss

    return lambda decays, epochs: [run_trial(decay, epochs) for decay in decays]


FRAMEWORKS = {
    "anygrad sparse": (make_anygrad_search, "csr"),
    "anygrad dense": (make_anygrad_search, "dense"),
    "PyTorch dense": (make_torch_search, "dense"),
    "PyTorch CSR": (make_torch_search, "csr"),
    "PyTorch CSR, SciPy transpose": (make_torch_search, "transposed"),
}


def measure_search(name: str, options: argparse.Namespace) -> dict[str, Any]:
    widths = options.words, options.width, 1
    workload = replace(WORKLOADS["imdb-epoch"], widths=widths, shuffled_rows=options.rows)
    x, y = load_dataset(workload, options.data)
    split_index, (make_search, mode) = round(TRAINING_FRACTION * len(y)), FRAMEWORKS[name]
    run_search = make_search(
        workload, [(x[:split_index], y[:split_index]), (x[split_index:], y[split_index:])], mode
    )
    del x
    memory, start = PeakMemoryTracker(), perf_counter()
    losses = run_search(np.logspace(-5, -2, options.strengths).tolist(), options.epochs)
    seconds, growth = perf_counter() - start, memory.get_peak_growth()
    peak = None if growth is None else memory.baseline_bytes + growth
    return {"seconds": seconds, "peak": peak, "losses": losses}


def measure_in_subprocess(name: str, arguments: list[str]) -> dict[str, Any] | None:
    command = [sys.executable, __file__, *arguments, "--serve", name]
    process = subprocess.run(command, env=make_child_environment(), stdout=subprocess.PIPE)
    return None if process.returncode else json.loads(process.stdout)


def format_row(name: str, results: dict[str, Any]) -> list[str]:
    if (result := results[name]) is None:
        return [name, "", "", "", "", "FAILED"]
    reference = next(other for other in reversed(results.values()) if other)
    max_difference = np.abs(np.subtract(result["losses"], reference["losses"])).max()
    status = "agree" if max_difference <= LOSS_TOLERANCE else f"DISAGREE by {max_difference:.3f}"
    ratios = []
    for peer, target in TARGETS.items():
        peer_seconds = [
            other["seconds"] for key, other in results.items() if other and key.startswith(peer)
        ]
        ratio = min(peer_seconds, default=0) / result["seconds"]
        cell = f"{ratio:.2f}x" if ratio else ""
        if ratio and name == "anygrad sparse":
            cell += f" (target {target}x, {'met' if ratio >= target else 'MISSED'})"
        ratios.append(cell)
    peak = "" if result["peak"] is None else f"{result['peak'] / 1e6:.0f}"
    return [name, f"{result['seconds']:.1f}", *ratios, peak, status]


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--data", type=Path, help="aclImdb_v1.tar.gz or its directory; default: synthetic data"
    )
    add_argument(
        "--contenders", dest="frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS)
    )
    add_argument("--serve", choices=FRAMEWORKS, help=argparse.SUPPRESS)
    sizes = {"strengths": 10, "epochs": 20, "rows": 25_000, "words": 10_000, "width": 256}
    for name, default in sizes.items():
        add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    for name in sizes:
        minimum = 2 if name == "rows" else 1
        if (value := getattr(options, name)) < minimum:
            parser.error(f"--{name} must be at least {minimum}, got {value}")
    if options.serve:
        print(json.dumps(measure_search(options.serve, options)))
        return 0

    results = {name: measure_in_subprocess(name, arguments) for name in options.frameworks}
    header = ["Framework", "Seconds", *(f"Over {peer}" for peer in TARGETS), "Peak, MB", "Losses"]
    rows = [format_row(name, results) for name in results]
    environment = describe_host() | {"Data": "IMDB" if options.data else "generated"}
    environment["Sizes"] = ", ".join(f"{name} {getattr(options, name):,}" for name in sizes)
    print(*(f"- {name}: {value}" for name, value in environment.items()), "", sep="\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    return int(any(row[-1] != "agree" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
