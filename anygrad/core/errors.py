class ShapeError(RuntimeError, ValueError):
    """Incompatible shapes. PyTorch raises `RuntimeError` for these, and NumPy `ValueError`."""
