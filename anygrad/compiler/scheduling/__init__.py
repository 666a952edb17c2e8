"""Lowering, loop fusion and memory planning, shared by the CPU and GPU code generators."""

from anygrad.compiler.scheduling.pipeline import Plan, make_plan
from anygrad.compiler.scheduling.target import Target
