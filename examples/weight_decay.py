"""Weight decay regularizes a linear regression with 200 features and only 20 training rows.

The model is trained twice: with a manual loop on raw tensors, and with `nn`, `optim` and `fit`.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import anygrad
import anygrad.nn.functional as F
from anygrad import History, nn, optim
from anygrad.utils.data import DataLoader, TensorDataset

FEATURE_COUNT, TRAINING_ROW_COUNT, TEST_ROW_COUNT = 200, 20, 100
DECAYS = (0, 3)


def make_data(row_count):
    x = anygrad.randn(row_count, FEATURE_COUNT)
    y = 0.05 + 0.01 * x.sum(1, keepdim=True) + 0.01 * anygrad.randn(row_count, 1)
    return TensorDataset(x, y)


def train_manually(train, test, decay, epochs, lr=0.003):
    w = anygrad.normal(1.0, 1.0, (FEATURE_COUNT, 1), requires_grad=True)
    b = anygrad.zeros(1, requires_grad=True)

    def compute_squared_loss(x, y):
        return ((x @ w + b - y) ** 2 / 2).mean()

    @anygrad.compile
    def train_step(x, y):
        loss = compute_squared_loss(x, y) + decay / 2 * (w**2).sum()
        loss.backward()
        with anygrad.no_grad():
            for parameter in (w, b):
                parameter -= lr * parameter.grad
                parameter.grad = None

    history, batches = History(), DataLoader(train, batch_size=1, shuffle=True)
    for _ in range(epochs):
        for x, y in batches:
            train_step(x, y)
        with anygrad.no_grad():
            history.append(
                {
                    "loss": compute_squared_loss(*train.tensors),
                    "val_loss": compute_squared_loss(*test.tensors),
                }
            )
    return history, w


def train_with_fit(train, test, decay, epochs, lr=0.001):
    model = nn.Linear(FEATURE_COUNT, 1)
    groups = [{"params": model.weight, "weight_decay": decay}, {"params": model.bias}]
    history = anygrad.fit(
        model,
        F.l1_loss,
        optim.SGD(groups, lr=lr),
        train,
        epochs=epochs,
        batch_size=1,
        validation_data=DataLoader(test, batch_size=len(test)),
    )
    return history, model.weight


TRAINING_FUNCTIONS = {
    "Manual loop: squared error / 2": train_manually,
    "With fit: absolute error": train_with_fit,
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="numpy (the default) or cupy")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(), help="the directory for the plot")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    if args.backend:
        anygrad.set_backend(args.backend)
    args.output.mkdir(parents=True, exist_ok=True)

    anygrad.manual_seed(args.seed)
    train, test = make_data(TRAINING_ROW_COUNT), make_data(TEST_ROW_COUNT)
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for ax, (title, train_model) in zip(
        figure.subplots(1, 2), TRAINING_FUNCTIONS.items(), strict=True
    ):
        print(f"{title}\n  decay  training loss  test loss  norm of w")
        histories = {}
        for decay in DECAYS:
            anygrad.manual_seed(
                args.seed + 1
            )  # The same initial weights and batches for each decay.
            history, w = train_model(train, test, decay, args.epochs)
            losses, test_losses = history["loss"], history["val_loss"]
            print(f"{decay:7}{losses[-1]:15.3g}{test_losses[-1]:11.3g}{w.norm().item():11.3g}")
            histories[f"decay {decay}"] = History(
                {"training loss": losses, "test loss": test_losses}
            )
        History.compare(histories, log=True, title=title, ax=ax).get_legend().set_visible(False)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    figure.legend(ax.lines, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    path = args.output / "weight_decay.png"
    figure.savefig(path, dpi=150)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
