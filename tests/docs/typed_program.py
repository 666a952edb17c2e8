"""A user's program. It runs, and `mypy --strict` infers the types that it asserts."""

from collections.abc import Sequence
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import anygrad
import anygrad.nn.functional as F
from anygrad import History, Size, Tensor, nn, optim
from anygrad.nn.utils.rnn import PackedSequence, pack_sequence
from anygrad.regularization import parameter_groups
from anygrad.utils.checkpoint import checkpoint
from anygrad.utils.data import DataLoader, Dataset, TensorDataset, random_split


class Net(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU())
        self.pool = nn.MaxPool2d(2)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.fc = nn.Linear(8, classes)
        self.scale = nn.Parameter(anygrad.ones(()))
        self.register_buffer("mean", anygrad.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        x = assert_type(self.features(x - self.mean), Tensor)
        x = assert_type(self.pool(x), Tensor).flatten(1)
        for block in self.blocks:
            x = x + F.gelu(block(x))
        return assert_type(self.fc(x), Tensor) * self.scale

    @anygrad.compile
    def predict_probabilities(self, x: Tensor) -> Tensor:
        return self(x).softmax(-1)


class SequenceModel(nn.Module):
    def __init__(self) -> None:
        self.embed, self.lstm, self.gru = nn.Embedding(5, 4), nn.LSTM(4, 4), nn.GRUCell(4, 4)
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, tokens: Tensor, *, scale: float = 1) -> tuple[Tensor, Tensor]:
        x, (h, c) = assert_type(self.lstm(self.embed(tokens)), tuple[Tensor, tuple[Tensor, Tensor]])
        assert_type(self.lstm(pack_sequence([x]))[0], PackedSequence)
        return self.attention(x, x, x)[0] * scale, assert_type(self.gru(h, c), Tensor)


class CallOverridingLinear(nn.Linear):
    def __call__(self, input: Tensor) -> Tensor:
        return assert_type(super().__call__(input), Tensor)


class ImageDataset(Dataset[tuple[Tensor, int]]):
    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return anygrad.randn(1, 4, 4), index % 3


device = anygrad.device(anygrad.get_default_device())
model = assert_type(Net(3).to(device), Net)
loss_fn = nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = optim.AdamW(parameter_groups(model, weight_decay=0.01), lr=1e-3)
scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10)
images, labels = anygrad.randn(8, 1, 4, 4), anygrad.randint(3, (8,))
train, test = random_split(TensorDataset(images, labels), [0.5, 0.5])

# Layers and losses
assert_type(model(images), Tensor)
assert_type(SequenceModel()(anygrad.tensor([1, 2]), scale=2), tuple[Tensor, Tensor])
assert_type(CallOverridingLinear(4, 1)(images), Tensor)
assert_type(loss_fn(model(images), labels), Tensor)
assert_type(F.cross_entropy(model(images), labels), Tensor)
assert_type(F.max_pool2d(F.relu(images), 2), Tensor)
assert_type(checkpoint(model, images), Tensor)
assert_type(model.fc.weight.grad, Tensor | None)
assert_type(next(model.parameters()), nn.Parameter)
assert_type(model.state_dict()["fc.bias"], Tensor)


# Steps and loaders
@anygrad.compile(fullgraph=True)
def train_step(x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()
    assert_type(nn.utils.clip_grad_norm_(model.parameters(), 1.0), Tensor)
    optimizer.step()
    return loss


@anygrad.no_grad()
def compute_accuracy(network: nn.Module, loader: DataLoader[tuple[Tensor, ...]]) -> float:
    return sum((y == network(x).argmax(1)).sum().item() for x, y in loader) / len(loader.dataset)


@anygrad.no_grad
def predict_labels(x: Tensor) -> Tensor:
    with anygrad.inference_mode():
        return model(x).argmax(1)


def collate_to_dict(examples: list[tuple[Tensor, int]]) -> dict[str, Tensor]:
    return {"x": anygrad.stack([x for x, _ in examples])}


loader = DataLoader(train, batch_size=2, shuffle=True)
for x, y in loader:
    assert_type(x, Tensor)
    assert_type(assert_type(train_step(x.to(device), y), Tensor).item(), float)
    scheduler.step()
for batch in DataLoader(ImageDataset(), 2):
    assert_type(batch, Sequence[Tensor])
for dict_batch in DataLoader(ImageDataset(), 2, collate_fn=collate_to_dict):
    model(dict_batch["x"])
assert_type(compute_accuracy(model, DataLoader(test, 4)), float)
assert_type(predict_labels(images), Tensor)
assert_type(scheduler.get_last_lr(), list[float])
assert_type(anygrad.GradScaler(enabled=False).scale(images), Tensor)

# Compiled modules, and fit
model = anygrad.compile(model)
assert_type(model(images), Tensor)
assert_type(model.predict_probabilities(images), Tensor)
assert_type(anygrad.compile(predict_labels)(images), Tensor)
history = assert_type(anygrad.fit(model, loss_fn, optimizer, loader, progress=False), History)
assert_type(history["loss"], list[float])
assert_type(anygrad.evaluate(model, F.cross_entropy, test, metrics="accuracy"), dict[str, float])
predictions = assert_type(anygrad.predict(model, images), Tensor)

# Tensors
a = anygrad.randn(3, 3, requires_grad=True)
assert_type(-(2 * a + 1) / 3 @ a.T**2 - np.ones(3), Tensor)
assert_type((a == 0) | (a != 1) & ~(a < 2), Tensor)
assert_type(a[0, 1:][None][..., [0]], Tensor)
assert_type(a.view(-1).float().mean(0, keepdim=True).exp().clamp(min=0), Tensor)
assert_type(a.max(), Tensor)
assert_type(a.max(1).indices, Tensor)
assert_type(a.topk(2, dim=1).values, Tensor)
assert_type(a.chunk(3)[0], Tensor)
assert_type(a.nonzero(), Tensor)
assert_type(a.unique(), Tensor)
assert_type(a.type(anygrad.float64), Tensor)
assert_type(a.shape, Size)
assert_type(a.size(0), int)
assert_type(a.detach().numpy(), NDArray[Any])
assert_type(anygrad.cat([a, anygrad.where(a > 0, a, 0)], dim=1), Tensor)
assert_type(anygrad.einsum("ij,jk->ik", a, a), Tensor)
assert_type(anygrad.linalg.norm(a), Tensor)
assert_type(anygrad.autograd.grad(a.sum(), a)[0], Tensor)
a.sum().backward()
assert a.grad is not None
with anygrad.no_grad():
    a -= 0.1 * assert_type(a.grad, Tensor)
    a[0] = 0
    model.fc.weight -= 0.1


def trigger_type_errors() -> None:
    """Each line must be a type error, or `mypy --strict` reports its `ignore` as unused."""
    model(images, labels)  # type: ignore[call-arg]
    model.fc(inputs=images)  # type: ignore[call-arg]
    train_step(images)  # type: ignore[call-arg]
    images.sume()  # type: ignore[attr-defined]
    DataLoader(train, batchsize=2)  # type: ignore[call-overload]
