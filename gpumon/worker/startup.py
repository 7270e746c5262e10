"""From a request to a loaded spec and a device, in the order that Triton and PyTorch need."""

import os
from collections.abc import Callable
from pathlib import Path

from gpumon import kernels
from gpumon.errors import InputError
from gpumon.worker.devices import Cuda, Device, choose_device, has_gpu
from gpumon.worker.failures import missing_module_advice
from gpumon.worker.loader import Spec, load_spec
from gpumon.worker.triton_hooks import compile_for


def start(
    spec: str | None,
    source: bytes | None,
    device: str,
    target: str | None,
    before_using_gpu: Callable[[], None] | None = None,
) -> tuple[str, Spec, Device]:
    """Load ``spec``, which is a path, a built-in's name, or None for this machine's default.

    Without ``before_using_gpu``, a GPU is only looked at, and cannot be timed on.
    """
    try:
        if target:
            compile_for(target)
        elif device == "interpreter":
            os.environ["TRITON_INTERPRET"] = "1"
        if spec is None:
            on_cpu = not target and (device == "cpu" or (device == "auto" and not has_gpu()))
            spec = kernels.CPU_DEFAULT if on_cpu else kernels.GPU_DEFAULT
        if before_using_gpu and device.startswith("cuda"):
            import torch  # noqa: F401 - takes seconds, which other workers must not wait through

            before_using_gpu()
        path = kernels.path_of(spec) or Path(spec)
        loaded = load_spec(str(path), path.read_bytes() if source is None else source)
        chosen = choose_device(device, target, loaded.uses_torch)
    except ModuleNotFoundError as error:
        raise InputError(missing_module_advice(error) or str(error)) from error
    if chosen.kind == "cpu" and spec in kernels.TRITON:
        raise InputError(
            f"{spec} is a Triton kernel, which needs a GPU. Without one, check its results with "
            "--device interpreter, or compile it with --target cuda:90."
        )
    if before_using_gpu and isinstance(chosen, Cuda):
        chosen.prepare()
    return spec, loaded, chosen
