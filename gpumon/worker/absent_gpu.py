"""Answering for the absent GPU of ``--target``, so that kernels can be compiled for it.

Libraries choose their code by what they learn of the GPU. Nothing here runs or times anything.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from gpumon.errors import InputError
from gpumon.units import GIB, KIB
from gpumon.worker.resources import SHARED_KIB, require_fit
from gpumon.worker.triton_fit import prove_target
from gpumon.worker.triton_specs import route_launches

# A target stands for many models of GPU, which differ in these.
_MULTIPROCESSORS, _MEMORY_BYTES = 128, 80 * GIB


def _cannot_time(*args: Any, **options: Any) -> Any:
    raise RuntimeError("nothing can be timed under --target, which only compiles")


def compile_for(target: str) -> None:
    """From now on a launch compiles its kernel for ``target``, and runs nothing."""
    if target not in SHARED_KIB:
        raise InputError(f"Unknown target {target}. Choose from: {', '.join(SHARED_KIB)}.")
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    backend, _, name = target.partition(":")
    warp_size = 64 if name.startswith("gfx9") else 32
    shared_bytes = SHARED_KIB[target] * KIB
    architecture = int(name) if backend == "cuda" else name
    chosen = triton.backends.compiler.GPUTarget(backend, architecture, warp_size)
    properties = {
        "max_shared_mem": shared_bytes,
        "multiprocessor_count": _MULTIPROCESSORS,
        "max_num_regs": 65536,
        "warpSize": warp_size,
    }
    driver = SimpleNamespace(
        is_absent=True,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
        get_current_target=lambda: chosen,
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: sys.modules["torch"].device("cpu"),
        get_benchmarker=lambda: _cannot_time,
        get_device_interface=_cannot_time,
    )
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run
    triton.JITFunction.run = lambda self, /, *a, **named: launch(
        self, *a, **named | {"warmup": True}
    )
    prove_target(target, require_fit)
    os.environ.setdefault("TRITON_ALWAYS_COMPILE", "1")  # else a cache hit passes for compile time
    route_launches()
    if importlib.util.find_spec("torch"):
        major, minor = (
            divmod(int(name), 10) if backend == "cuda" else (int(name[3:-2]), int(name[-2]))
        )
        about = SimpleNamespace(
            name=target,
            major=major,
            minor=minor,
            gcnArchName=name,
            warp_size=warp_size,
            total_memory=_MEMORY_BYTES,
            multi_processor_count=_MULTIPROCESSORS,
            regs_per_multiprocessor=65536,
            shared_memory_per_block=48 * KIB if backend == "cuda" else shared_bytes,
            shared_memory_per_block_optin=shared_bytes,
            shared_memory_per_multiprocessor=shared_bytes,
        )
        _answer_for_torch(about)


def _is_pytorch(frame: Any) -> bool:
    """PyTorch and gpumon would act on a GPU that they were told of."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "gpumon")


def _answer_for_torch(about: SimpleNamespace) -> None:
    import torch

    def answering(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        return lambda *args, **named: (
            real(*args, **named) if _is_pytorch(sys._getframe(1)) else answer
        )

    answers = {
        "is_available": True,
        "is_bf16_supported": about.major >= 8,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": about.name,
        "get_device_capability": (about.major, about.minor),
        "get_device_properties": about,
        "set_device": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, answering(getattr(torch.cuda, name), answer))
    torch.cuda.device = type("device", (contextlib.nullcontext, torch.cuda.device), {})
    torch.Tensor.is_cuda = property(lambda tensor: not _is_pytorch(sys._getframe(1)))

    def on_cpu(value: Any) -> Any:
        is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return "cpu" if is_gpu else value

    class TensorsOnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), named: Any = None
        ) -> Any:
            if function is torch.Tensor.cuda:
                return args[0]
            args = map(on_cpu, args) if function is torch.Tensor.to else args
            return function(*args, **{name: on_cpu(each) for name, each in (named or {}).items()})

    TensorsOnCpu().__enter__()
