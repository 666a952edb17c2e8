"""Choose a network's width and weight decay on IMDB's training set, then test it once."""

import argparse
from pathlib import Path

import anygrad
import anygrad.nn.functional as F
from anygrad.models import DynamicFFN
from anygrad.regularization import parameter_groups
from anygrad.tuning import diagnose, sweep

VOCABULARY_SIZE, BATCH_SIZE = 10_000, 512
LOSS = F.binary_cross_entropy_with_logits


def build_trial(decay, width):
    model = DynamicFFN(1, VOCABULARY_SIZE, width, 1)
    return model, anygrad.optim.Adam(parameter_groups(model, weight_decay=decay))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="numpy (the default) or cupy")
    parser.add_argument(
        "--data", type=Path, help="aclImdb_v1.tar.gz or its directory; by default it is downloaded"
    )
    parser.add_argument("--decays", type=float, nargs="+", default=[0, 1e-4, 1e-3, 1e-2])
    parser.add_argument("--widths", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--rule", choices=["best", "one_se"], default="best")
    parser.add_argument("--epochs", type=int, default=40, help="maximum; trials stop early")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(), help="the directory for the results")
    args = parser.parse_args(argv)
    if args.backend:
        anygrad.set_backend(args.backend)
    args.output.mkdir(parents=True, exist_ok=True)

    reviews = anygrad.datasets.imdb(args.data, num_words=VOCABULARY_SIZE, sparse=True)
    result = sweep(
        build_trial,
        LOSS,
        reviews.train,
        {"decay": args.decays, "width": args.widths},
        folds=args.folds,
        rule=args.rule,
        seed=args.seed,
        epochs=args.epochs,
        patience=3,
        batch_size=BATCH_SIZE,
        metrics="accuracy",
    )
    print(result)
    result.to_csv(args.output / "sweep.csv")
    result.plot(title="Width and weight decay on IMDB", path=args.output / "sweep.png")
    print(f"Saved sweep.csv and sweep.png in {args.output}")
    if not result.interrupted:
        print(diagnose(result.history()))
        scores = anygrad.evaluate(result.model, LOSS, reviews.test, metrics="accuracy")
        print(f"Test accuracy {scores['accuracy']:.2%}")


if __name__ == "__main__":
    main()
