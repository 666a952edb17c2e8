"""A convolutional network on Fashion-MNIST: a PyTorch script with its imports changed."""

import argparse
import time
from pathlib import Path

import anygrad as torch
import anygrad.nn as nn
import anygrad.nn.functional as F
from anygrad.datasets import fashion_mnist
from anygrad.optim.lr_scheduler import CosineAnnealingLR
from anygrad.utils.data import DataLoader


def build_conv_block(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(build_conv_block(1, 16), build_conv_block(16, 32))
        self.hidden = nn.Linear(32 * 7 * 7, 128)
        self.dropout = nn.Dropout(0.25)
        self.output = nn.Linear(128, 10)

    def forward(self, images):
        x = torch.flatten(self.features(images), 1)
        return self.output(self.dropout(F.relu(self.hidden(x))))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="numpy (the default) or cupy")
    parser.add_argument(
        "--data",
        type=Path,
        help="the directory of the four .gz files; by default they are downloaded",
    )
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    if args.backend:
        torch.set_backend(args.backend)
    torch.manual_seed(args.seed)

    data = fashion_mnist(args.data)
    train_loader = DataLoader(data.train, batch_size=100, shuffle=True)
    test_loader = DataLoader(data.test, batch_size=250)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    scheduler = CosineAnnealingLR(optimizer, T_max=args.epochs * len(train_loader))

    @torch.compile(fullgraph=True)
    def train_step(images, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    @torch.compile(fullgraph=True)
    def count_correct(images, labels):
        return (model(images).argmax(1) == labels).sum()

    for epoch in range(1, args.epochs + 1):
        start, total_loss = time.perf_counter(), 0.0
        model.train()
        for images, labels in train_loader:
            total_loss += train_step(images, labels)
            scheduler.step()
        model.eval()
        with torch.no_grad():
            correct_count = sum(count_correct(images, labels) for images, labels in test_loader)
        print(
            f"epoch {epoch}: loss {total_loss.item() / len(train_loader):.3f}, "
            f"test accuracy {correct_count.item() / len(data.test):.1%}, "
            f"{time.perf_counter() - start:.1f} s"
        )


if __name__ == "__main__":
    main()
