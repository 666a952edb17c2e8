"""Compiles CUDA C++ with NVRTC, which requires no GPU or driver."""

import pytest

CUPY_DEFAULT_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


def assert_compiles(source, options, architectures=("sm_80", "sm_90")):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    for architecture in architectures:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"step.cu", 0, [], [])
        flags = [
            *options,
            *CUPY_DEFAULT_OPTIONS,
            f"-arch={architecture}",
            "--ptxas-options=-warn-spills",
        ]
        flags = [flag.encode() for flag in flags]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])  # NVRTC writes into it.
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(program)
        assert status == 0 and b"spill" not in log, log.decode()
