"""The workloads in PyTorch: eager, captured in a CUDA graph, and through torch.compile."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
import torch._dynamo
import torch._inductor.config
from torch import Tensor, nn

from bench.frameworks import TrainingSetup
from bench.models import build_model, get_loss_function, make_forward
from bench.workloads import ADAM_BETAS, ADAM_EPS, Workload

Step = Callable[[Tensor, Tensor], Tensor]
CALLS_BEFORE_CAPTURE = 3
CHANNELS_LAST_MODELS = ("resnet", "mobilenet")


def build_initialized_model(workload: Workload) -> nn.Module:
    model = build_model(torch, workload)
    for parameter, value in zip(model.parameters(), workload.make_parameters(), strict=True):
        parameter.detach().copy_(torch.from_numpy(value))
    return model


class TorchAdapter:
    def __init__(self, backend: str) -> None:
        self.on_gpu = backend == "cupy"
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        # Kernels that gpu.sh compiled on a busy GPU are autotuned again on the idle one.
        torch._inductor.config.autotune_local_cache = False
        gc.freeze()  # Otherwise every garbage collection would traverse PyTorch's modules.

    def describe_environment(self) -> dict[str, str]:
        hardware = (
            torch.cuda.get_device_name() if self.on_gpu else f"{torch.get_num_threads()} threads"
        )
        return {"PyTorch": f"{torch.__version__} on {hardware}"}

    def prepare_training(self, mode: str, workload: Workload) -> TrainingSetup:
        model = build_initialized_model(workload).to(self.device)
        if workload.model in CHANNELS_LAST_MODELS:
            model = model.to(memory_format=torch.channels_last)
        run_forward = make_forward(torch, workload, model, self.device.type)
        build_step = partial(_make_eager_step, model, workload)
        compile_mode = "reduce-overhead" if self.on_gpu else None
        step: Step
        if mode == "compiled" and workload.model == "lstm":
            # torch.func and torch.compile cannot trace nn.LSTM, so this step has graph breaks.
            step = torch.compile(build_step(run_forward), dynamic=False)
        elif mode == "compiled" and (
            not workload.runs_on_cpu or workload.model in CHANNELS_LAST_MODELS
        ):
            # torch.func cannot update batch norm's buffers, and the fused optimizer is as fast.
            step = build_step(
                torch.compile(run_forward, mode=compile_mode, fullgraph=True, dynamic=False)
            )
        elif mode == "compiled":
            functional_step = _make_functional_step(model, workload)
            step = torch.compile(functional_step, mode=compile_mode, fullgraph=True, dynamic=False)
        elif mode == "graph":
            step = _CudaGraphStep(build_step(run_forward, capturable=True))
        else:
            step = build_step(run_forward)
        synchronize = torch.cuda.synchronize if self.on_gpu else torch.cpu.synchronize
        return TrainingSetup(step, _make_batch_source(workload, self.device), synchronize)

    def release_memory(self) -> None:
        torch.compiler.reset()
        gc.collect()
        if self.on_gpu:
            torch.cuda.synchronize()
            # Each stream keeps a cuBLAS workspace, which would count in every later peak.
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def get_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.on_gpu else None


def _make_eager_step(
    model: nn.Module, workload: Workload, run_forward: Step, *, capturable: bool = False
) -> Step:
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    biases = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    decay_group = {"params": weights, "weight_decay": workload.weight_decay}
    groups = [decay_group, {"params": biases, "weight_decay": 0.0}]
    options = (
        {} if workload.optimizer == "SGD" else {"capturable": capturable}
    )  # SGD needs no flag.
    optimizer = getattr(torch.optim, workload.optimizer)(groups, workload.lr, fused=True, **options)

    def run_step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = run_forward(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step


def _make_functional_step(model: nn.Module, workload: Workload) -> Step:
    """Return a `torch.func` step, which compiles to one graph that includes the update."""
    loss_function, (beta1, beta2) = get_loss_function(torch, workload), ADAM_BETAS
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    adam_parameters = {} if workload.optimizer == "SGD" else parameters
    means = {name: torch.zeros_like(value) for name, value in adam_parameters.items()}
    squares = {name: torch.zeros_like(value) for name, value in adam_parameters.items()}
    step_count = next(iter(parameters.values())).new_zeros(())
    for state in (*parameters.values(), *means.values(), *squares.values(), step_count):
        # reduce-overhead disables its CUDA graph if a non-static input is mutated.
        torch._dynamo.mark_static_address(state)

    def compute_loss(values: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return loss_function(torch.func.functional_call(model, values, (x,)), y)

    def run_step(x: Tensor, y: Tensor) -> Tensor:
        grads, loss = torch.func.grad_and_value(compute_loss)(parameters, x, y)
        if adam_parameters:
            step_count.add_(1)
        for name, value in parameters.items():
            grad, is_decoupled = grads[name], workload.optimizer == "AdamW"
            if value.ndim > 1 and is_decoupled:
                value.mul_(1 - workload.lr * workload.weight_decay)
            elif value.ndim > 1:
                grad = grad + workload.weight_decay * value
            if adam_parameters:
                mean = means[name].lerp_(grad, 1 - beta1) / (1 - beta1**step_count)
                square = squares[name].lerp_(grad * grad, 1 - beta2) / (1 - beta2**step_count)
                grad = mean / (square.sqrt() + ADAM_EPS)
            value.sub_(workload.lr * grad)
        return loss

    return run_step


class _CudaGraphStep:
    """`step` as one CUDA graph for each batch size. Every call trains exactly once."""

    def __init__(self, step: Step) -> None:
        self.step, self.stream = step, torch.cuda.Stream()
        self.call_counts: Counter[int] = Counter()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        batch_size = x.shape[0]
        if batch_size not in self.graphs:
            self.call_counts[batch_size] += 1
            if self.call_counts[batch_size] <= CALLS_BEFORE_CAPTURE:
                return self._run_warmup_step(x, y)
            graph, static_x, static_y = torch.cuda.CUDAGraph(), x.clone(), y.clone()
            with torch.cuda.graph(graph, stream=self.stream):  # Capture executes nothing.
                self.graphs[batch_size] = graph, static_x, static_y, self.step(static_x, static_y)
        graph, static_x, static_y, loss = self.graphs[batch_size]
        static_x.copy_(x)
        static_y.copy_(y)
        graph.replay()
        return loss

    def _run_warmup_step(self, x: Tensor, y: Tensor) -> Tensor:
        """Run an eager step on the capture stream, to allocate optimizer state and workspaces."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            loss = self.step(x, y)
        torch.cuda.synchronize()
        return loss


def _make_batch_source(
    workload: Workload, device: torch.device
) -> Callable[[int | None], Iterable[Sequence[Tensor]]]:
    if not workload.shuffled_rows:
        batches = [
            (torch.tensor(x, device=device), torch.tensor(y, device=device))
            for x, y in workload.make_batches()
        ]
        if workload.model in CHANNELS_LAST_MODELS:
            batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]
        return lambda seed: batches
    x, y = (torch.as_tensor(array, device=device) for array in workload.make_examples())

    def iterate_epoch_batches(seed: int | None) -> Iterator[Sequence[Tensor]]:
        if seed is None:
            order = torch.randperm(workload.row_count, device=device)
        else:
            order = torch.as_tensor(workload.get_row_order(seed), device=device)
        for row_indices in order.split(workload.batch_size):
            yield x.index_select(0, row_indices), y.index_select(0, row_indices)

    return iterate_epoch_batches
