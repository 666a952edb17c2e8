"""JIT compilation of LLVM IR for the host CPU."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from anygrad_numpy.codegen import object_cache
from anygrad_numpy.codegen.object_layout import check_object_layout

_OPT_LEVEL = 2


class CpuInfo(NamedTuple):
    triple: str
    name: str
    features: str
    vector_bytes: int
    register_count: int


@cache
def get_host_cpu() -> CpuInfo:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    register_count = 32 if vector_bytes == 64 or not triple.startswith("x86") else 16
    return CpuInfo(
        triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, register_count
    )


def check_host() -> None:
    """Raise unless generated code can run in this process."""
    llvm.check_jit_execution()
    check_object_layout()
    if not get_host_cpu().triple.startswith(("x86_64", "aarch64", "arm64")):
        raise NotImplementedError(
            f"unsupported target triple {get_host_cpu().triple!r}; "
            "native code requires x86_64 or aarch64"
        )


def compile_module(text: str, cpu: CpuInfo, is_process_specific: bool = False) -> Any:
    """Compile the LLVM IR `text` for `cpu`, and return the engine that owns the code.

    The IR is already vectorized and in SSA form, so no optimization pass runs on it. The code is
    cached on disk unless `is_process_specific`, which means that `text` contains addresses.
    """
    check_host()  # LLVM ignores a failed mprotect, and calling the code would then crash.
    target = llvm.Target.from_triple(cpu.triple)
    target_machine = target.create_target_machine(cpu.name, cpu.features, opt=_OPT_LEVEL, jit=True)
    key = f"{llvm.llvm_version_info} {cpu} {_OPT_LEVEL}\n{text}"
    if is_process_specific or (code := object_cache.load_object_code(key)) is None:
        module = _parse_module(text, target_machine)
        module.verify()
        code = target_machine.emit_object(module)
        if not is_process_specific:
            object_cache.store_object_code(key, code)
    engine = llvm.create_mcjit_compiler(_parse_module("", target_machine), target_machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _parse_module(text: str, target_machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    return module
