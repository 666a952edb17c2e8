"""The functional forms of the layers and losses."""

from anygrad.nn.functional.activations import *
from anygrad.nn.functional.attention import *
from anygrad.nn.functional.conv import *
from anygrad.nn.functional.dense import *
from anygrad.nn.functional.distances import *
from anygrad.nn.functional.dropouts import *
from anygrad.nn.functional.embeddings import *
from anygrad.nn.functional.losses import *
from anygrad.nn.functional.margin_losses import *
from anygrad.nn.functional.normalization import *
from anygrad.nn.functional.padding import *
from anygrad.nn.functional.pooling import *
from anygrad.nn.functional.upsampling import *
from anygrad.ops.blas import linear as linear
from anygrad.ops.elementwise import sigmoid as sigmoid, tanh as tanh
