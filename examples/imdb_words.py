"""The words that an L1 penalty keeps in a logistic regression on IMDB film reviews."""

import argparse
import textwrap
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

import anygrad
import anygrad.nn.functional as F
from anygrad import nn, optim
from anygrad.regularization import parameter_groups, sparsity

VOCABULARY_SIZE, BATCH_SIZE, PLOTTED_WORD_COUNT = 10_000, 512, 30
LOSS = F.binary_cross_entropy_with_logits
OPTIMIZERS = {
    "adam": partial(optim.Adam, lr=0.01),
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9),
}


def plot_word_weights(report, path):
    pairs = sorted(report.strongest(PLOTTED_WORD_COUNT), key=lambda pair: pair[1])
    figure = Figure(figsize=(6, 7), layout="constrained")
    ax = figure.add_subplot()
    weights = [weight for _, weight in pairs]
    ax.barh(range(len(pairs)), weights, color=["C0" if w > 0 else "C1" for w in weights])
    ax.set_yticks(range(len(pairs)), [word for word, _ in pairs], parse_math=False)
    ax.set_xlabel("weight (log-odds of a positive review)")
    ax.set_title(f"The strongest of the {len(report.kept):,} words that L1 keeps")
    ax.margins(y=0.01)
    figure.savefig(path, dpi=150)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="numpy (the default) or cupy")
    parser.add_argument(
        "--data", type=Path, help="aclImdb_v1.tar.gz or its directory; by default it is downloaded"
    )
    parser.add_argument("--l1", type=float, default=0.001, help="L1 strength; larger is sparser")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(), help="the directory for the plot")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    if not args.l1 > 0:
        parser.error(f"--l1 must be positive, got {args.l1}")
    if args.backend:
        anygrad.set_backend(args.backend)
    args.output.mkdir(parents=True, exist_ok=True)

    reviews = anygrad.datasets.imdb(args.data, num_words=VOCABULARY_SIZE, sparse=True)
    anygrad.manual_seed(args.seed)
    model = nn.Linear(VOCABULARY_SIZE, 1)
    nn.init.zeros_(model.weight)  # So that a column which no review uses is never kept.
    optimizer = OPTIMIZERS[args.optimizer](parameter_groups(model, l1=args.l1))
    anygrad.fit(model, LOSS, optimizer, reviews.train, epochs=args.epochs, batch_size=BATCH_SIZE)
    scores = anygrad.evaluate(model, LOSS, reviews.test, batch_size=BATCH_SIZE, metrics="accuracy")

    report = sparsity(
        model, reviews.vocabulary + [""] * (VOCABULARY_SIZE - len(reviews.vocabulary))
    )
    print(
        f"l1={args.l1:g} keeps {len(report.kept):,} of {len(reviews.vocabulary):,} words; "
        f"test accuracy {scores['accuracy']:.1%}"
    )
    for heading, sign in (("Positive", 1), ("Negative", -1)):
        words = [word for word, weight in report.strongest() if weight * sign > 0]
        print(f"\n{heading}, strongest first:\n{textwrap.fill(' '.join(words), 100)}")
    path = args.output / f"imdb_words_{args.optimizer}.png"
    plot_word_weights(report, path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    main()
