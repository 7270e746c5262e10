import os
import pathlib
import time

import gpumon

WAYS = {
    "loop": lambda n: sum(i for i in range(n)),
    "builtin": lambda n: sum(range(n)),
    "off_by_one": lambda n: n * (n + 1) // 2,
    "abort": lambda n: os.abort(),
    "raise": lambda n: n // 0,
    "formula": lambda n: n * (n - 1) // 2,
}


@gpumon.kernel(space={"how": list(WAYS)}, shapes=[{"n": 1000}])
def triangle(config, shape, device):
    print("setting up", config["how"])
    while config["how"] == "raise" and not pathlib.Path("seen").exists():
        time.sleep(0.1)
    n = shape["n"]
    return gpumon.Case(lambda: WAYS[config["how"]](n), lambda: sum(range(n)), flops=n)
