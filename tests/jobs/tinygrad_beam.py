"""An unmodified tinygrad script: a BEAM search over a small matmul, on the CPU. It needs clang.

tinygrad keeps every program that it compiles, so its workers grow unless they are replaced.
The search stops after one round. For a long one, set BEAM=2 and BEAM_MIN_PROGRESS=0.
"""

import os

os.environ.update(DEV="CPU", CACHELEVEL="0", BEAM_MAX_TASKS_PER_CHILD="100000")
os.environ.setdefault("BEAM", "1")
os.environ.setdefault("BEAM_MIN_PROGRESS", "1000000")  # microseconds
os.environ.setdefault("PARALLEL", "2")

from tinygrad import Tensor

SIZE = 8

if __name__ == "__main__":
    a = [[float((row * 3 + column) % 7) for column in range(SIZE)] for row in range(SIZE)]
    expected = [[sum(x * y for x, y in zip(p, q, strict=True)) for q in a] for p in a]
    assert (Tensor(a) @ Tensor(a).T).tolist() == expected
    print("result correct")
