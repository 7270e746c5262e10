"""An unmodified Inductor script: max-autotune of one Linear, on the CPU. It needs g++.

Its cache is new each time, unless TORCHINDUCTOR_CACHE_DIR names one.
"""

import os
import tempfile

cache = tempfile.TemporaryDirectory()
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache.name)
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.update(TORCHINDUCTOR_FREEZING="1", OMP_NUM_THREADS="1")

import torch  # noqa: E402

if __name__ == "__main__":
    layer, x = torch.nn.Linear(64, 32).eval(), torch.rand(16, 64)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layer, mode="max-autotune")(x), layer(x))
    print("result correct")
