"""Data-parallel training on synthetic data: `mpiexec -n 2 python examples/distributed.py`.

Any number of ranks prints the same losses, and so does plain `python`.
"""

import argparse

import anygrad
import anygrad.distributed as dist
import anygrad.nn.functional as F
from anygrad import nn

ROW_COUNT, BATCH_SIZE, FEATURE_COUNT, CLASS_COUNT = 6000, 128, 32, 10


def main(argv=None, callbacks=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="numpy (the default) or cupy")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint", help="a file to resume from, on any number of ranks")
    parser.add_argument("--output", help="a .safetensors file for the weights")
    options = parser.parse_args(argv)
    if options.backend:
        anygrad.set_backend(options.backend)
    dist.init_process_group()

    anygrad.manual_seed(0)  # So that every rank generates the same data.
    inputs = anygrad.randn(ROW_COUNT, FEATURE_COUNT)
    labels = (inputs @ anygrad.randn(FEATURE_COUNT, CLASS_COUNT)).argmax(1)

    model = nn.Sequential(nn.Linear(FEATURE_COUNT, 128), nn.Tanh(), nn.Linear(128, CLASS_COUNT))
    history = anygrad.fit(
        model,
        F.cross_entropy,
        anygrad.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        (inputs, labels),
        epochs=options.epochs,
        batch_size=BATCH_SIZE,
        validation_split=0.1,
        metrics="accuracy",
        callbacks=callbacks,
        checkpoint=options.checkpoint,
    )
    if dist.get_rank() == 0:
        print(history)
        if options.output:
            anygrad.save(model.state_dict(), options.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
