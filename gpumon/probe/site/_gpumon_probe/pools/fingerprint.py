"""A digest of a value and all that it holds, which two processes can compare.

It is a hash of the value's pickle. What cannot be pickled is described instead, or is an obstacle.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import gc
import hashlib
import io
import itertools
import mmap
import pickle
import re
import sys
import types
import weakref
import zlib
from typing import Any

from . import memos, user_code

_FRAME_BYTES = 1 << 17  # pickle writes anything larger straight from its object
_MAX_PICKLED_BYTES, _MAX_BUFFER_BYTES = 64 << 20, 4 << 30

# Their state is outside the process, or is a setting that the handover compares.
_HANDLES = (
    *("multiprocessing.", "concurrent.futures.", "logging.", "_multiprocessing.", "socket."),
    *("joblib.externals.loky.", "loky.", "os._Environ", "threading.Thread", "ctypes.CDLL"),
    *("ctypes.PyDLL", "_abc.", "_struct.", "builtins.Struct", "builtins.PyCapsule", "typing."),
    *("builtins.getset_descriptor", "builtins.member_descriptor", "_collections._tuplegetter"),
    *("dataclasses.", "torch._ops.", "tqdm.", "psutil.", "_cffi_backend.", "re.Match"),
)
_EFFECTS = re.compile("print|write|next|rand.*|choice|shuffle|uniform|uuid.*")
_VARIADIC = 0x4 | 0x8  # the flags of code that takes *args, or **kwargs
_WRAPPERS = ("__wrapped__", "py_func", "fn")  # those of functools, Numba and Triton


class Opaque(Exception):
    """Its argument says what the value is, or holds, that cannot be compared."""


def described(*parts: object) -> None:
    """Takes the place of a constructor in a pickle that is never loaded."""


def name_of(kind: Any) -> str:
    module = getattr(kind, "__module__", "")
    return f"{'__main__' if module in user_code.MAINS else module}.{kind.__qualname__}"


def is_generator(value: Any) -> bool:
    """Whether it makes random numbers, and keeps a state to do so."""
    kind: Any = type(value)
    return is_generator_class(kind)


@functools.cache
def is_generator_class(kind: type) -> bool:
    names = {name_of(each) for each in kind.__mro__}
    return "random.SystemRandom" not in names and not names.isdisjoint(
        (
            *("_random.Random", "numpy.random.mtrand.RandomState", "torch._C.Generator"),
            "numpy.random._generator.Generator",
        )
    )


def is_array(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


class Fingerprints:
    def __init__(self) -> None:
        self.code: list[Any] = []
        """The user's functions and classes in the last value, which its digest only names."""
        self.writers: dict[int, Any] = {}
        """The buffered files in all values, by descriptor."""
        self.unaltered: set[int] = set()
        """The ids of memos whose results the user's code only looks at."""
        self._pickled_bytes = self._buffer_bytes = 0
        self._hash = hashlib.sha256()

    def of(self, value: Any) -> bytes:
        self.code, self._hash = [], hashlib.sha256()
        pickler = _Pickler(self, 5, buffer_callback=lambda buffer: self.write(buffer.raw()))
        pickler.describe = self._describe
        try:
            pickler.dump(value)
        except Opaque:
            raise
        except Exception as error:
            raise Opaque(f"cannot be compared ({error})") from None
        return self._hash.digest()

    def write(self, data: Any) -> None:
        size_bytes = memoryview(data).nbytes
        if size_bytes > _FRAME_BYTES:
            self._buffer_bytes += size_bytes
        else:
            self._pickled_bytes += size_bytes
        if self._pickled_bytes > _MAX_PICKLED_BYTES or self._buffer_bytes > _MAX_BUFFER_BYTES:
            raise Opaque("is too large to compare")
        self._hash.update(b"%d" % zlib.crc32(data) if size_bytes > _FRAME_BYTES else data)

    def _describe(self, value: Any) -> Any:
        """What to pickle in this value's place, or None to leave that to the value."""
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._describe_code(value)
        if issubclass(kind, types.ModuleType):
            name = object.__getattribute__(value, "__dict__").get("__name__")
            return "__main__" if name in user_code.MAINS else name or ""
        if issubclass(kind, io.IOBase) and not issubclass(kind, (io.BytesIO, io.StringIO)):
            return self._describe_file(value)
        if (memory := self._describe_memory(value)) is not None:
            return memory
        name = name_of(kind)
        if name.startswith(_HANDLES) or issubclass(kind, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            return ()
        if name in ("_thread.lock", "_thread.RLock"):
            return repr(value).startswith("<locked")
        if kind is itertools.count:
            return repr(value)
        if name.startswith("itertools.") or kind is types.GeneratorType:
            raise Opaque("is an iterator whose place cannot be seen")
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind in (staticmethod, classmethod, property, types.MappingProxyType):
            return [each for each in gc.get_referents(value) if type(each) is not str]
        if issubclass(kind, weakref.ref):
            return (value(),)
        if name in ("_thread._local", "functools.cached_property"):
            return {key: each for key, each in vars(value).items() if key != "lock"}
        if name == "_contextvars.ContextVar":
            return (value.get(None),)
        if name in ("_csv.writer", "_csv.reader"):
            return [each for each in gc.get_referents(value) if "Dialect" not in repr(type(each))]
        if kind is memos.Memo:
            return value.__wrapped__, _cached_state(value, id(value) in self.unaltered)
        if user_code.is_users_class(kind):
            hides = any(name in vars(kind) for name in ("__getstate__", "__reduce__"))
            return (kind, getattr(value, "__dict__", None)) if hides else None
        own = getattr(value, "__dict__", {}) if callable(value) else {}
        inner = [own[name] for name in _WRAPPERS if callable(own.get(name))]
        return inner or None

    def _describe_code(self, value: Any) -> Any:
        if issubclass(type(value), type):
            self.code += [value] if user_code.is_users_class(value) else []
        elif user_code.is_users(value.__globals__):
            self.code.append(value)
        else:  # a library's decorator may have wrapped one of the user's functions
            held = gc.get_referents(*value.__closure__ or ())
            return name_of(value), [each for each in held if type(each) is types.FunctionType]
        return name_of(value)

    def _describe_file(self, file: Any) -> Any:
        if file.closed:
            return "closed"
        raw = getattr(getattr(file, "buffer", file), "raw", file)
        if type(raw) is not io.FileIO or (raw is not file and raw.readable() and raw.writable()):
            raise Opaque("is an open file whose buffer cannot be seen")
        if raw is not file and raw.writable():
            self.writers[raw.fileno()] = file
        elif raw is not file:
            return raw.fileno(), file.tell()  # what it has read ahead is lost with the worker
        return (raw.fileno(),)

    def _describe_memory(self, value: Any) -> Any:
        """Memory that is shared is the successor's too, and other processes may be writing it."""
        if is_array(value) and not value.dtype.hasobject:
            owner = value
            while is_array(owner) and owner.base is not None:
                owner = owner.base
            if owner is not value:
                address = value.__array_interface__["data"][0]
                is_shared = _is_shared(address)
                return (value.shape, value.strides, value.dtype.str) if is_shared else None
        elif issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ())):
            storage = value.untyped_storage()
            if value.is_cuda:
                raise Opaque("is on a GPU")
            data = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
            return str(value.dtype), [*value.shape], data, value.grad if value.is_leaf else None
        elif type(value) in (memoryview, mmap.mmap) or hasattr(type(value), "_b_base_"):
            place = value.tell() if type(value) is mmap.mmap else None
            with memoryview(value) as view:
                if not view.readonly and view.nbytes:
                    first = ctypes.c_char.from_buffer(view)
                    if not _is_shared(ctypes.addressof(first)):
                        self.write(view)
                    del first
            return (place,)
        return None


class _Pickler(pickle.Pickler):
    describe: Any

    def reducer_override(self, value: Any) -> Any:
        parts = None if value is described else self.describe(value)
        if parts is None:
            return NotImplemented
        return described, (type(value).__name__,), [parts]  # as its state, which may hold it


def _cached_state(function: Any, is_unaltered: bool) -> list[Any]:
    """A memo can be filled again, unless that shows, or tasks may have altered what it holds."""
    values = memos.results(function)
    if memos.is_librarys(function):
        return [each for each in values if is_generator(each) or hasattr(type(each), "__next__")]
    state = [] if is_unaltered or all(map(memos.is_immutable, values)) else values
    code = getattr(function.__wrapped__, "__code__", None)
    if code and user_code.is_users(function.__wrapped__.__globals__):
        takes_any = code.co_argcount or code.co_kwonlyargcount or code.co_flags & _VARIADIC
        stores = any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(code))
        if not takes_any or stores or any(map(_EFFECTS.fullmatch, code.co_names)):
            return [len(values), *state]
    return state


def _is_shared(address: int) -> bool:
    return any(start <= address < end for start, end in shared_ranges())


@functools.cache
def shared_ranges() -> list[tuple[int, int]]:
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0].split(b"-") for line in maps if line.split()[1].endswith(b"s")]
    return [(int(start, 16), int(end, 16)) for start, end in spans]
