"""Re-exports `AdamW` at PyTorch's module path."""

from anygrad.optim.adam import AdamW

__all__ = ["AdamW"]
