"""The example, in which rank 1 is killed at the end of the second epoch."""

import os
import runpy
import signal
from pathlib import Path

from anygrad import distributed as dist


def kill_rank_one(history):
    if history.epochs == 2 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "distributed.py"))
example["main"](callbacks=kill_rank_one)
