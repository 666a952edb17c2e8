"""`compile`: trace a call, guard its assumptions, and run it as one executable.

`api` is the entry point, and `cache` decides whether a call is traced, run compiled or run eagerly.
`tracing` captures a call's graph, guards and outputs. `ir`, `passes` and `scheduling` lower the
graph for a backend's code generator. `cache_entry` generates the Python function that checks the
guards, runs the executable and rebuilds the outputs.
"""

from anygrad.compiler.api import CompiledFunction, compile
from anygrad.compiler.cache import CompileStats, CompileWarning
from anygrad.compiler.tracing.tracer import CompileError

__all__ = ["CompiledFunction", "compile", "CompileError", "CompileStats", "CompileWarning"]
