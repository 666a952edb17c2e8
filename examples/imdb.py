"""Two remedies for overfitting on IMDB film reviews: a smaller model (B), and weight decay (C)."""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

import anygrad
import anygrad.nn.functional as F
from anygrad import History, optim
from anygrad.models import DynamicFFN
from anygrad.utils.data import random_split

VOCABULARY_SIZE, BATCH_SIZE = 10_000, 512
LOSS = F.binary_cross_entropy_with_logits
OPTIMIZERS = {"adam": partial(optim.Adam, lr=0.001), "sgd": partial(optim.SGD, lr=0.1)}


class RunConfig(NamedTuple):
    label: str
    layers: int
    width: int
    decay: float = 0.0


EXPERIMENTS = {
    "B": (
        "Model size",
        [RunConfig("4 layers, from 128 units", 4, 128), RunConfig("1 layer of 4 units", 1, 4)],
    ),
    "C": (
        "Weight decay",
        [RunConfig("no decay", 1, 256), RunConfig("weight decay 0.01", 1, 256, 0.01)],
    ),
}


def train_and_report(config, train, validation, test, args):
    anygrad.manual_seed(args.seed + 1)  # Models of one shape get the same weights and batches.
    model = DynamicFFN(config.layers, VOCABULARY_SIZE, config.width, 1)
    groups = [{"params": model.weights(), "weight_decay": config.decay}, {"params": model.bias()}]
    start = time.perf_counter()
    history = anygrad.fit(
        model,
        LOSS,
        OPTIMIZERS[args.optimizer](groups),
        train,
        epochs=args.epochs,
        batch_size=BATCH_SIZE,
        validation_data=validation,
    )
    seconds = time.perf_counter() - start
    scores = anygrad.evaluate(model, LOSS, test, batch_size=BATCH_SIZE, metrics="accuracy")
    print(
        f"  {config.label}: validation loss min {min(history['val_loss']):.3f}, "
        f"last {history['val_loss'][-1]:.3f}; test accuracy {scores['accuracy']:.1%}; "
        f"{seconds:.1f} s"
    )
    return history


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="numpy (the default) or cupy")
    parser.add_argument(
        "--data", type=Path, help="aclImdb_v1.tar.gz or its directory; by default it is downloaded"
    )
    parser.add_argument("--experiment", type=str.upper, choices=EXPERIMENTS, help="default: both")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(), help="the directory for the plots")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    if args.backend:
        anygrad.set_backend(args.backend)
    args.output.mkdir(parents=True, exist_ok=True)

    reviews = anygrad.datasets.imdb(args.data, num_words=VOCABULARY_SIZE)
    anygrad.manual_seed(args.seed)
    train, validation = random_split(reviews.train, [0.6, 0.4])
    for letter in args.experiment or EXPERIMENTS:
        topic, configs = EXPERIMENTS[letter]
        title = f"{topic} on IMDB, with {OPTIMIZERS[args.optimizer].func.__name__}"
        print(f"{letter}. {title}")
        histories = {
            config.label: train_and_report(config, train, validation, reviews.test, args)
            for config in configs
        }
        figure = Figure(figsize=(7, 4.2), layout="constrained")
        History.compare(histories, title=title, ax=figure.add_subplot())
        path = args.output / f"imdb_{letter.lower()}_{args.optimizer}.png"
        figure.savefig(path, dpi=150)
        print(f"Saved {path}")


if __name__ == "__main__":
    main()
