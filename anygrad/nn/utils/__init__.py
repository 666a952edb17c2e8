"""Gradient clipping, packed sequences and other helpers, under PyTorch's names."""

from anygrad.nn.utils import rnn
from anygrad.nn.utils.clip_grad import *
from anygrad.nn.utils.convert_parameters import *
from anygrad.nn.utils.spectral import *
