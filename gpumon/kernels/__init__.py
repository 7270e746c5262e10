"""The built-in specs. Each is an ordinary spec file, which only a worker loads."""

from pathlib import Path

CPU_DEFAULT = "cpu_suite"
GPU_DEFAULT = "matmul"

TRITON = {
    "matmul": "Triton fp16 matrix product",
    "mm_plus_mm": "Triton A@B + C@D in one kernel",
    "softmax": "Triton softmax over rows",
    "layernorm": "Triton layer normalisation",
    "attention": "Triton causal attention",
}
BUILT_IN = {CPU_DEFAULT: "PyTorch matmul, attention and convolution on the CPU", **TRITON}


def path_of(name: str) -> Path | None:
    return Path(__file__).with_name(f"{name}.py") if name in BUILT_IN else None
