"""Answering for the absent GPU of ``--target``, so that kernels can be compiled for it.

Libraries choose their code by what they learn of the GPU. Nothing here runs or times anything.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from gpumon.errors import InputError
from gpumon.units import GIB, KIB, MIB
from gpumon.worker.resources import SHARED_KIB, require_fit
from gpumon.worker.triton_fit import prove_target
from gpumon.worker.triton_specs import route_launches

# A target stands for many models of GPU, which differ in these.
_MULTIPROCESSORS, _MEMORY_BYTES = 128, 80 * GIB
# What a spec may do once it hears that there is a GPU. All of it does nothing.
_IDLE_FUNCTIONS = """init set_device synchronize current_stream default_stream set_stream
reset_peak_memory_stats reset_max_memory_allocated set_per_process_memory_fraction"""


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
    triton.JITFunction.run = lambda *args, **named: launch(*args, **named | {"warmup": True})
    prove_target(target, require_fit)
    os.environ.setdefault("TRITON_ALWAYS_COMPILE", "1")  # else a cache hit passes for compile time
    route_launches()
    if importlib.util.find_spec("torch"):
        _answer_for_torch(target, chosen, shared_bytes)


def _is_pytorch(frame: Any) -> bool:
    """PyTorch and gpumon would act on a GPU that they were told of."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "gpumon")


def _answer_for_torch(name: str, target: Any, shared_bytes: int) -> None:
    from unittest.mock import MagicMock

    import torch

    def answering(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        return lambda *args, **named: (
            real(*args, **named) if _is_pytorch(sys._getframe(1)) else answer
        )

    arch, is_nvidia, idle = target.arch, target.backend == "cuda", MagicMock()
    major, minor = divmod(arch, 10) if is_nvidia else (int(arch[3:-2]), int(arch[-2]))
    about = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        gcnArchName=str(arch),
        warp_size=target.warp_size,
        total_memory=_MEMORY_BYTES,
        multi_processor_count=_MULTIPROCESSORS,
        L2_cache_size=40 * MIB,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 * KIB if is_nvidia else shared_bytes,
        shared_memory_per_block_optin=shared_bytes,
        shared_memory_per_multiprocessor=shared_bytes,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": major >= 8,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": about,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
    }
    for asked, answer in (answers | dict.fromkeys(_IDLE_FUNCTIONS.split(), idle)).items():
        setattr(torch.cuda, asked, answering(getattr(torch.cuda, asked), answer))
    for kind in (
        "device",
        "Stream",
        "StreamContext",
        "Event",
    ):  # they stay classes, as PyTorch needs
        getattr(torch.cuda, kind).__new__ = lambda *args, **named: idle
    torch.Tensor.is_cuda = property(lambda tensor: not _is_pytorch(sys._getframe(1)))

    def on_cpu(value: Any) -> Any:
        is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return "cpu" if is_gpu or type(value) is int else value

    class TensorsOnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, call: Any, _: Any, args: Any = (), named: Any = None) -> Any:
            if call in (torch.Tensor.cuda, torch.Tensor.pin_memory):
                return args[0]
            args = map(on_cpu, args) if call is torch.Tensor.to else args
            named = {n: on_cpu(v) if n == "device" else v for n, v in (named or {}).items()}
            named.pop("pin_memory", None)
            return call(*args, **named)

    class Generators(type):
        def __call__(cls, device: Any = None) -> Any:
            return generator()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, generator)

    generator, torch.Generator = torch.Generator, Generators("Generator", (), {})
    set_default = torch.set_default_device
    torch.set_default_device = lambda device: set_default(on_cpu(device))
    TensorsOnCpu().__enter__()
