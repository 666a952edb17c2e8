"""This process's rank and world size, for the layers below `anygrad.distributed`."""

from anygrad.core.symbolic_scalars import TrackedDict

rank_state = TrackedDict(rank=0, world_size=0)
"""`world_size=0` means that there is no distributed job. Compiled functions track both entries."""
