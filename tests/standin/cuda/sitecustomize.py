"""Gives torch and Triton a stand-in GPU as soon as they are imported. See ../README.md."""

import importlib.util
import json
import os
import sys
import time
import types

state = types.SimpleNamespace(poisoned=False, initialised=False)
allocator = dict.fromkeys(("allocated", "waiting", "cached", "split", "retries", "ooms"), 0)
peaks = {"allocated": 0, "reserved": 0}


def visible():
    """The name and number of each GPU that this process may see."""
    gpus = list(enumerate(os.environ["STANDIN_CUDA"].split(",")))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if chosen is None else [gpus[int(n)] for n in chosen.split(",") if n]


def log(what):
    entry = {"what": what, "gpu": visible()[0][0], "pid": os.getpid(), "at": time.monotonic()}
    with open(os.environ["STANDIN_CUDA_LOG"], "a") as file:  # noqa: PTH123
        file.write(json.dumps(entry) + "\n")


def hold(**figures):
    """Specs call this to say what the allocator holds, beside the flush buffer."""
    allocator.update(figures)
    for name in peaks:
        peaks[name] = max(peaks[name], memory_stats()[f"{name}_bytes"]["all"]["current"])


def memory_stats(device=0):
    assert state.initialised, "asking the allocator must not initialise CUDA"
    sizes = {"allocated": allocator["allocated"] + (256 << 20)}
    sizes["active"] = sizes["allocated"] + allocator["waiting"]
    sizes["reserved"] = sizes["active"] + allocator["cached"] + allocator["split"]
    sizes["inactive_split"] = allocator["split"]
    stats = {
        f"{name}_bytes": {"all": {"current": size, "peak": peaks.get(name, size)}}
        for name, size in sizes.items()
    }
    return {**stats, "num_alloc_retries": allocator["retries"], "num_ooms": allocator["ooms"]}


def synchronize():
    if state.poisoned:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        log("event")
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return (end.at - self.at) * 1000


class FlushBuffer:
    def zero_(self):
        log("flush")


def patch_torch(torch):
    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, classes, args=(), kwargs=None):
            kwargs = dict(kwargs or {})
            if kwargs.get("device") == "cuda":
                log("allocate")
                state.initialised = True
                while torch.cuda._queued_calls:
                    call = torch.cuda._queued_calls.pop()[0]
                    if not call.__module__.startswith("torch"):
                        call()
                hold()
                if function is torch.empty and args == ((256 << 20) // 4,):
                    return FlushBuffer()
                kwargs["device"] = "cpu"
            return function(*args, **kwargs)

    def properties(ordinal):
        number, name = visible()[ordinal]
        return types.SimpleNamespace(
            name=name, uuid=f"standin-{number}", L2_cache_size=50 << 20, total_memory=16 << 30
        )

    torch.cuda.is_available = lambda: bool(visible())
    torch.cuda.device_count = lambda: len(visible())
    torch.cuda.get_device_properties = properties
    torch.cuda.synchronize = synchronize
    torch.cuda.Event = Event
    torch.cuda.is_initialized = lambda: state.initialised
    torch.cuda.get_allocator_backend = lambda: "native"
    torch._C._cuda_memoryStats = memory_stats
    torch.cuda.memory.is_initialized = torch.cuda.is_initialized
    torch._C._cuda_resetPeakMemoryStats = lambda device: log("reset peaks")
    OnCpu().__enter__()


def patch_triton(triton):
    class Driver:
        utils = types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 232448},
            load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        )

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return triton.backends.compiler.GPUTarget("cuda", 90, 32)

        def launcher_cls(self, source, metadata):
            return lambda *arguments: log("launch")

    triton.runtime.driver.set_active(Driver())


class AfterImport:
    def __init__(self):
        self.patches = {"torch": patch_torch, "triton": patch_triton}
        self.finding = False

    def find_spec(self, name, path=None, target=None):
        if name not in self.patches or self.finding:
            return None
        self.finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding = False
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self.patches[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, AfterImport())
