"""The real cuDNN library accepts the benchmark's graphs at full size, without a GPU."""

import dataclasses
import json

import pytest

from anygrad_cupy.cudnn import calls
from anygrad_numpy.namespace import NumpyNamespace
from bench.anygrad_adapter import AnygradAdapter
from bench.workloads import WORKLOADS

cudnn = pytest.importorskip("cudnn")
pytestmark = pytest.mark.backends("numpy")

H100_PROPERTIES = {
    "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000,
    "multiProcessorCount": 132, "warpSize": 32, "maxCtasPerSM": 32, "maxThreadsPerSM": 2048,
    "maxThreadsPerBlock": 1024, "maxRegistersPerSM": 65536, "regsPerBlock": 65536,
    "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxSharedMemoryPerBlock": 48 * 1024, "maxSharedMemoryPerBlockOptin": 227 * 1024,
    "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0,
    "totalGlobalMem": 80 * 2**30, "l2CacheSize": 50 * 2**20,
    "smClockRateKHz": 1_980_000, "memClockRateKHz": 2_619_000,
    "pciDeviceId": 0, "cudaDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1,
}  # fmt: skip


@pytest.fixture(scope="module")
def library():
    from anygrad_cupy.cudnn.plans import Cudnn

    properties = cudnn.create_device_properties(json.dumps(H100_PROPERTIES))
    return Cudnn(device_property=properties, sm_version=90)


def make_dense_call(op, shapes, dtype):
    assert calls.is_eligible(op, shapes, dtype)
    return calls.make_call(op, [calls.make_dense_spec(op, shape, dtype) for shape in shapes])


def collect_ops(workload, monkeypatch):
    """Return each convolution op of a step with batch size 1, with its operands' shapes."""
    ops = set()

    def record_op(xp, op, *operands):
        if op.name in calls.CONVOLUTION_ROLES:
            ops.add((op, tuple(x.shape for x in operands)))
        return False

    monkeypatch.setattr(NumpyNamespace, "supports_extern", record_op)
    training = AnygradAdapter("numpy").prepare_training(
        "eager", dataclasses.replace(workload, batch_size=1)
    )
    training.step(*training.batches(0)[0])
    return ops


@pytest.mark.parametrize("name", ["resnet18", "resnet18-fp32", "mobilenet"])
def test_every_convolution_has_a_plan(name, library, monkeypatch):
    workload = WORKLOADS[name]
    dtype = "bfloat16" if workload.uses_bfloat16 else "float32"
    ops = collect_ops(dataclasses.replace(workload, uses_bfloat16=False), monkeypatch)
    assert len(ops) >= 32
    for op, operand_shapes in ops:
        shapes = [*operand_shapes, *op.result_shapes]
        input_index, _, output_index = calls.CONVOLUTION_ROLES[op.name]
        for index in (input_index, output_index):
            shapes[index] = (workload.batch_size, *shapes[index][1:])
        call = make_dense_call(op._replace(result_shapes=(shapes[2],)), shapes[:2], dtype)
        assert library.find_plan(call) is not None, call


@pytest.mark.parametrize("name", ["gpt-10m", "gpt2"])
def test_attention_graphs_are_valid(name, library):
    """Attention engines require the driver, so validate the graphs without building plans."""
    workload = WORKLOADS[name]
    shape = workload.batch_size, workload.heads, workload.tokens, 64
    options = calls.AttentionOptions(0.125, True)
    forward_op = calls.ExternOp("attention", options, (shape, shape[:3]))
    forward = make_dense_call(forward_op, [shape] * 3, "bfloat16")
    output, logsumexp = forward.results
    backward_op = calls.ExternOp("attention_backward", options, (shape,) * 3)
    backward = calls.make_call(backward_op, [*forward.operands, output, output, logsumexp])
    assert [len(library.define_graph(call)[1]) for call in (forward, backward)] == [5, 9]
