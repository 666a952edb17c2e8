"""The CPU code generator: emits vectorized LLVM IR for a plan, and compiles it with llvmlite."""
