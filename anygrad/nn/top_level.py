"""The names that PyTorch also exports at its top level, or under `torch.random`."""

from anygrad import ops
from anygrad.core.tensor import Tensor
from anygrad.nn.functional import conv1d, conv2d, conv3d, cosine_similarity, pairwise_distance
from anygrad.ops.config import backends
from anygrad.ops.module_aliases import register_module_alias

__all__ = [
    "random", "detach", "conv1d", "conv2d", "conv3d", "cosine_similarity",
    "pairwise_distance", "backends",
]  # fmt: skip

random = register_module_alias(
    "random", ops.manual_seed, ops.initial_seed, ops.seed, ops.get_rng_state, ops.set_rng_state
)


def detach(input: Tensor) -> Tensor:
    """Return a tensor that shares the storage of `input` and requires no gradient."""
    return input.detach()
