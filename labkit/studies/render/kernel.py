"""A batch's kernel: ipykernel, made to lose no output and to end even if the batch is killed."""

import os
import threading
import time
from typing import Any

from ipykernel.kernelapp import IPKernelApp

from labkit.garbage import collect_less


class BatchKernel(IPKernelApp):
    def init_iopub(self, context: Any) -> None:
        # ZeroMQ drops whatever a slow reader lets pile up past a limit, so the limit is lifted.
        context.sndhwm = 0
        super().init_iopub(context)


def _end_with(parent: int) -> None:
    # ipykernel's own watch misses a parent's death where another process adopts orphans.
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    collect_less()
    batch = int(os.environ.get("JPY_PARENT_PID", os.getppid()))
    if os.name == "posix":
        threading.Thread(target=_end_with, args=(batch,), daemon=True).start()
    BatchKernel.launch_instance()
