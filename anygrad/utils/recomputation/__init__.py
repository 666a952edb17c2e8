"""Internals of `checkpoint` that reproduce the forward pass and verify the recomputation."""
