from __future__ import annotations

from itertools import pairwise

from anygrad import nn
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand


class DynamicFFN(nn.Module):
    """A multilayer perceptron with ReLU activations, whose width halves at each hidden layer.

    Args:
        num_layers: The number of hidden layers, which precede the linear output layer.
        input_size: The number of input features.
        hidden_size: The width of the first hidden layer.
        output_size: The number of output features.

    Raises:
        ValueError: If `num_layers` is negative, or a layer's width would be below 1.
    """

    def __init__(
        self, num_layers: int, input_size: int, hidden_size: int, output_size: int
    ) -> None:
        widths = [input_size, *(hidden_size // 2**depth for depth in range(num_layers))]
        if num_layers < 0 or min(*widths, output_size) < 1:
            raise ValueError(
                f"num_layers={num_layers} and hidden_size={hidden_size} give the layer widths "
                f"{[*widths, output_size]}, but num_layers must be 0 or more and each width at "
                "least 1; use fewer layers or a larger hidden_size"
            )
        self.layers = nn.Sequential()
        for in_features, out_features in pairwise(widths):
            self.layers.extend([nn.Linear(in_features, out_features), nn.ReLU()])
        self.layers.append(nn.Linear(widths[-1], output_size))

    def forward(self, input: Operand) -> Tensor:
        """Map `input` of shape `(..., input_size)` to an output of shape `(..., output_size)`."""
        return self.layers(input)

    def bias(self) -> list[nn.Parameter]:
        """Return the bias parameters, as `biases()` does."""
        return self.biases()
