"""Rank 1 fails in the mode given by `sys.argv[1]`, while rank 0 waits for it or sleeps."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import anygrad
from anygrad import distributed as dist, nn

failure_mode = sys.argv[1]
if (
    failure_mode.startswith("early")
    and os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1"
):
    if failure_mode == "early exit":
        sys.exit("no such file")
    raise KeyError("a missing column")
dist.init_process_group("mpi")
if failure_mode == "stall":  # The short timeout is safe only once the ranks are synchronized.
    dist.destroy_process_group()
    dist.init_process_group("mpi", timeout=timedelta(seconds=0.5))
if failure_mode == "parameter usage change":
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    model.module.forward = lambda name: getattr(model.module, name).sum()
    step = anygrad.compile(lambda name: model.zero_grad() or model(name).backward())
    for step_index in range(6):
        step("bias" if dist.get_rank() == 1 and step_index == 5 else "weight")
elif dist.get_rank() == 0:
    is_exit_undetected = failure_mode == "SystemExit" and sys.version_info < (3, 12)
    if failure_mode in ("exit before a collective", "stall") or is_exit_undetected:
        dist.barrier()
    elif failure_mode == "exit before a message":
        dist.recv(anygrad.zeros(1))
    elif failure_mode == "none":
        time.sleep(0.3)
        print("rank 0 finished")
    else:
        time.sleep(600)
elif failure_mode == "exception":
    raise KeyError("a missing column")
elif failure_mode == "SystemExit":
    raise SystemExit(3)
elif failure_mode == "sys.exit":
    sys.exit(3)
elif failure_mode == "SIGKILL":
    os.kill(os.getpid(), signal.SIGKILL)
elif failure_mode == "stall":
    time.sleep(600)
elif failure_mode == "none":
    with suppress(SystemExit):
        sys.exit(3)
    threading.Thread(target=lambda: sys.exit(3)).start()
    sys.exit()
