import os

import gpumon


@gpumon.kernel(space={"step": range(1, 501)}, shapes=[{"n": 1000}, {"n": 2000}])
def strided_sum(config, shape, device):
    n, step = shape["n"], config["step"]
    if step == 13:
        os.abort()
    return gpumon.Case(lambda: sum(range(0, n, step)) // (step != 7), flops=n / step)
