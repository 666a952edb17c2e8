"""Public datasets, loaded as tensors."""

from anygrad.datasets.fashion_mnist_dataset import Images, fashion_mnist
from anygrad.datasets.imdb_dataset import Reviews, imdb

__all__ = ["Images", "Reviews", "fashion_mnist", "imdb"]
