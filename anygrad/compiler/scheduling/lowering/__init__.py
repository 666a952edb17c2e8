"""Lowers each graph node to a `Pointwise` expression, and to a schedule node if it is realized.

Importing a module of rules registers them. An op with no rule becomes a fallback call.
"""

from anygrad.compiler.scheduling.lowering import calls, indexing, pointwise, reductions, views
from anygrad.compiler.scheduling.lowering.driver import LoweredGraph, is_fallback_call, lower_graph
