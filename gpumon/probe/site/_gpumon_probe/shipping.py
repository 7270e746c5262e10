"""Packing a launch in the job, and unpacking it in one of gpumon's workers.

Whatever is not installed goes by value, and so does every ``@triton.jit`` function, so that none of
the job's own modules is run again. The bytes of tensors go in a file of their own.
"""

from __future__ import annotations

import ast
import contextlib
import ctypes
import functools
import importlib.util
import inspect
import json
import linecache
import marshal
import os
import pickle
import shutil
import sys
import textwrap
from types import CodeType, ModuleType, SimpleNamespace
from typing import IO, Any

ASKED = json.loads(os.environ["GPUMON_TUNE"])
_CODE, _TENSORS = "launch.pickle", "tensors"
_LIBRARIES = ("numpy", "torch", "triton", "_gpumon_probe", "_gpumon_cloudpickle")
_KERNELS = {"JITCallable", "JITFunction", "InterpretedFunction"}
_IN_PART = {"Autotuner", "FunctionCtx", "Module"}
"""A closure may need one number from these, and the rest is large or cannot be pickled."""
_ALIGNMENT, _MARGIN_BYTES = 256, 64 << 10
_CHUNK_BYTES = 32 << 20
_COPIES = 3
"""A worker holds the tensors as they were, as the kernel leaves them, and as they are checked."""
_WORKER_BYTES = 1 << 30


def _gpumons_cloudpickle() -> Any:
    """Under a name of its own, since the job may have another version, or none."""
    spec: Any = importlib.util.spec_from_file_location("_gpumon_cloudpickle", ASKED["cloudpickle"])
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_cloudpickle = _gpumons_cloudpickle()


class Unmovable(Exception):
    """Why a launch cannot go to a worker."""


def refuse_addresses(arguments: dict[str, Any]) -> None:
    """They mean nothing in a worker. A GPU's memory is among the process's mappings too."""
    for name, value in arguments.items():
        if str(getattr(value, "dtype", "")) in ("torch.int64", "torch.uint64"):
            with contextlib.suppress(Exception):  # it is empty, or holds no values
                value = value[(0,) * value.ndim].item()
        if type(value) is int and value >= 1 << 32 and _is_mapped(value):
            raise Unmovable(f"its argument {name} holds an address in the job's memory")


def _is_mapped(address: int) -> bool:
    with open("/proc/self/maps", "rb") as file:
        spans = (line.split()[0].split(b"-") for line in file)
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


class Storage:
    """One storage. Its copy is as far past a multiple of 256, since compilers use alignment."""

    def __init__(self, start: int, size: int, padding: int, device: str) -> None:
        self.start, self.size, self.padding, self.device = start, size, padding, device

    @functools.cached_property
    def whole(self) -> Any:
        """In a worker: the padding, its bytes, and a margin that shows a write past their end."""
        torch, size = sys.modules["torch"], self.padding + self.size + _MARGIN_BYTES
        return torch.empty(size, dtype=torch.uint8, device=self.device)


def _view(memory: Storage, dtype: Any, offset: int, *layout: Any) -> Any:
    offset += memory.padding // dtype.itemsize
    return memory.whole.new_empty(0, dtype=dtype).set_(
        memory.whole.untyped_storage(), offset, *layout
    )


def _is_the_jobs(module: Any) -> bool:
    """Whether importing it in a worker would run some of the job again."""
    about = vars(module) if isinstance(module, ModuleType) else {}
    name, file = str(about.get("__name__")), str(about.get("__file__"))
    is_installed = "-packages/" in file or file.startswith(os.path.dirname(os.__file__))
    is_own = file.endswith(".py") and not is_installed and name.split(".")[0] not in _LIBRARIES
    return is_own or name in ("__main__", "__mp_main__")


def _kernel_state(kernel: Any) -> tuple[Any, ...]:
    """Triton compiles the source, which names more globals than the bytecode does."""
    function, held = kernel.fn, vars(kernel)
    source = getattr(kernel, "src", None)
    tree: Any = ast.parse(source or textwrap.dedent(inspect.getsource(function))).body[0]
    code, scope = function.__code__, function.__globals__
    used = _names_in(*tree.body) - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    used |= _names_in(tree.args, *filter(None, [tree.returns]))
    language = sys.modules["triton.language"]  # the interpreter looks for it among the globals
    named = {name: each for name, each in scope.items() if name in used or each is language}
    options = held.get("kwargs") or {
        name: held.get(name, held.get(f"_{name}"))
        for name in inspect.signature(type(kernel).__init__).parameters
        if name in held or f"_{name}" in held
    }
    options = {name: options[name] for name in options.keys() - {"fn", "launch_metadata"}}
    lines = linecache.getlines(code.co_filename)
    return function, options, named, lines, source, held.get("pre_run_hooks", ())


def _names_in(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _rebuild_kernel(kernel: Any, state: tuple[Any, ...]) -> None:
    """It gets the hash that it has in the job, which so finds the winner already compiled."""
    function, options, named, lines, source, hooks = state
    path = function.__code__.co_filename
    linecache.cache[path] = (0, None, lines, path)  # an undated entry is never refreshed
    function.__globals__.update(named)
    kernel.__init__(function, **options)
    if source and source != kernel.src:
        kernel._unsafe_update_src(source)
    for hook in hooks:
        kernel.add_pre_run_hook(hook)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class _LaunchPacker(_cloudpickle.Pickler):  # type: ignore[name-defined,misc]
    def __init__(self, file: IO[bytes], device: str) -> None:
        super().__init__(file)
        self._device = device
        self.storages: dict[tuple[int, int], tuple[Storage, Any]] = {}
        self.size_bytes = 0
        self._names: set[str] = set()
        """All that the code so far mentions."""
        self._partial: list[tuple[Any, set[str]]] = []
        """Objects that were sent empty, each with the attributes that have been looked for."""

    def reducer_override(self, value: Any) -> Any:
        kinds = {kind.__name__ for kind in type(value).__mro__}
        if isinstance(value, CodeType):  # cloudpickle drops its file's name, which Triton needs
            codes = [value]
            for code in codes:
                self._names.update(code.co_names)
                codes += [each for each in code.co_consts if isinstance(each, CodeType)]
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, sys.modules["torch"].Tensor):
            layout = (value.storage_offset(), tuple(value.shape), value.stride())
            return _view, (self._memory_of(value), value.dtype, *layout)
        if type(value) is (language := sys.modules["triton.language"]).dtype:  # `is` must hold
            name = next((n for n, each in vars(language).items() if each is value), None)
            return (getattr, (language, name)) if name else NotImplemented
        if kinds & _KERNELS:
            return _blank, (type(value),), _kernel_state(value), None, None, _rebuild_kernel
        if "_lru_cache_wrapper" in kinds:
            return functools.cache, (value.__wrapped__,)
        if kinds & _IN_PART or _is_the_jobs(value):
            self._partial.append((value, set()))
            return (SimpleNamespace, ()) if kinds & _IN_PART else (ModuleType, (value.__name__,))
        return super().reducer_override(value)

    def attributes_due(self) -> list[tuple[Any, str, Any]]:
        due = []
        for owner, seen in self._partial:
            for name in sorted(self._names - seen):
                with contextlib.suppress(Exception):
                    if not name.startswith("__"):
                        due.append((owner, name, getattr(owner, name)))
            seen |= self._names
        return due

    def _memory_of(self, tensor: Any) -> Storage:
        if tensor.device.type not in ("cpu", "cuda") or "Fake" in type(tensor).__name__:
            raise Unmovable(f"it has a {type(tensor).__name__} on {tensor.device}")
        storage = tensor.untyped_storage()
        address, size = place = storage.data_ptr(), storage.nbytes()
        if place not in self.storages:
            if any(a < address + size and address < a + n for a, n in self.storages):
                raise Unmovable("two of its tensors overlap, and neither is a view of the other")
            device = self._device if tensor.is_cuda else "cpu"
            memory = Storage(self.size_bytes, size, address % _ALIGNMENT, device)
            self.storages[place], self.size_bytes = (memory, storage), self.size_bytes + size
        return self.storages[place][0]


def pack(launch: object, folder: str, device: str) -> None:
    """``device`` is where a worker is to put the tensors that are on a GPU."""
    for module in filter(_is_the_jobs, list(sys.modules.values())):
        if module.__name__ in sys.modules:
            _cloudpickle.register_pickle_by_value(module)
    with open(os.path.join(folder, _CODE), "wb") as file:
        packer = _LaunchPacker(file, device)
        packer.dump(launch)
        while attributes := packer.attributes_due():
            packer.dump(attributes)
        packer.dump([])
        packer.dump([memory for memory, _ in packer.storages.values()])
    torch, size_bytes = sys.modules["torch"], packer.size_bytes
    size = f"its tensors take {size_bytes >> 20:,} MiB"
    if 2 * size_bytes > shutil.disk_usage(folder).free:
        raise Unmovable(f"{size}, over half of what is free in the temp folder. Set TMPDIR")
    if device == "cuda" and _COPIES * size_bytes + _WORKER_BYTES > torch.cuda.mem_get_info()[0]:
        raise Unmovable(f"{size}, and the GPU has no room for a worker with copies of them")
    with open(os.path.join(folder, _TENSORS), "wb") as file:
        for memory, storage in packer.storages.values():
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for start in range(0, memory.size, _CHUNK_BYTES):
                chunk = whole[start : start + _CHUNK_BYTES].cpu()
                file.write((ctypes.c_char * len(chunk)).from_address(chunk.data_ptr()))


def unpack(folder: str) -> tuple[Any, list[Storage]]:
    """The launch, and the memory behind its tensors, which is yet to be filled."""
    with open(os.path.join(folder, _CODE), "rb") as file:
        unpickler = pickle.Unpickler(file)
        launch = unpickler.load()
        while attributes := unpickler.load():
            for owner, name, value in attributes:
                setattr(owner, name, value)
        return launch, unpickler.load()
