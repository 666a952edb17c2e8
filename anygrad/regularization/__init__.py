"""Penalties as loss terms or as parameter groups, and a sparsity report."""

from anygrad.regularization.report import SparsityReport, sparsity
from anygrad.regularization.terms import elastic_net, group_lasso, l1, l2
from anygrad.regularization.weight_axes import parameter_groups

__all__ = [
    "l1", "l2", "elastic_net", "group_lasso", "parameter_groups", "sparsity", "SparsityReport",
]  # fmt: skip
