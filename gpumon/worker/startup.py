"""From a request to a loaded spec and a device, in the order that Triton and PyTorch need."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from gpumon import kernels
from gpumon.errors import InputError
from gpumon.worker.absent_gpu import compile_for
from gpumon.worker.captured import spec_of_launches
from gpumon.worker.devices import Device, choose_device, has_gpu
from gpumon.worker.failures import missing_module_advice
from gpumon.worker.loader import Spec, load_spec
from gpumon.worker.stopwatches import gpu_wait
from gpumon.worker.triton_fit import mend_interpreter


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(missing_module_advice(error) or str(error)) from error


@_advising()
def default_spec(device: str, target: str | None) -> str:
    on_cpu = not target and (device == "cpu" or (device == "auto" and not has_gpu()))
    return kernels.CPU_DEFAULT if on_cpu else kernels.GPU_DEFAULT


@_advising()
def load(name: str, source: bytes | None, device: str, target: str | None) -> Spec:
    """``name`` is a path, a built-in's, or the folder of a job's launches."""
    if target:
        compile_for(target)
    elif device == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"
    path = kernels.path_of(name) or Path(name)
    if source is None and path.is_dir():
        return spec_of_launches(path)
    return load_spec(str(path), path.read_bytes() if source is None else source)


@_advising()
def device_for(name: str, spec: Spec, device: str, target: str | None) -> Device:
    """A GPU is only looked at, and must be opened before anything is timed on it."""
    chosen = choose_device(device, target, spec.uses_torch)
    if chosen.kind == "interpreter":
        mend_interpreter()
    if chosen.kind == "cpu" and name in kernels.TRITON:
        raise InputError(
            f"{name} is a Triton kernel, which needs a GPU. Without one, check its results with "
            "--device interpreter, or compile it with --target cuda:90."
        )
    return chosen


def has_started_gpu() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized()) or gpu_wait() is not None
