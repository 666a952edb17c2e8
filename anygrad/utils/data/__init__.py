"""Datasets, samplers and the data loader."""

from anygrad.utils.data.collate import default_collate, default_convert
from anygrad.utils.data.dataloader import DataLoader
from anygrad.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from anygrad.utils.data.distributed import DistributedSampler
from anygrad.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from anygrad.utils.data.worker import get_worker_info

__all__ = [
    "DataLoader", "default_collate", "default_convert", "get_worker_info",
    "Dataset", "IterableDataset", "TensorDataset", "Subset", "ConcatDataset", "ChainDataset",
    "random_split", "Sampler", "BatchSampler", "RandomSampler", "SequentialSampler",
    "SubsetRandomSampler", "WeightedRandomSampler", "DistributedSampler",
]  # fmt: skip
