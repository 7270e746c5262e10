"""The GPU sampler's process: one line of readings for each line on its standard input."""

import os
import sys

from gpumon import prctl
from gpumon.protocol import encode


def main(backend_pid: int) -> None:
    prctl.die_with_parent(backend_pid)
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # drivers print
        from gpumon.sensors.nvml import Nvml

        nvml = Nvml()
        for _ in sys.stdin.buffer:
            answers.write(encode(nvml.read()))
            answers.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]))
