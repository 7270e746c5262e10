"""Loading a spec."""

import ast
import importlib.util
import linecache
import re
import sys
import traceback
import types
from dataclasses import dataclass, field
from pathlib import Path

from gpumon.errors import InputError
from gpumon.spec import MARKED, Kernel
from gpumon.worker import seeding
from gpumon.worker.failures import describe, locate, shorten
from gpumon.worker.identity import Identity, imported_names
from gpumon.worker.spec_code import SpecCode

_MACHINERY = (f"{Path(__file__).parents[1]}/", "<frozen importlib")
_CARETS = re.compile(r"^ +[~^]+\n", re.MULTILINE)


@dataclass(frozen=True)
class Spec:
    path: str
    kernels: list[Kernel]
    imports: set[str]
    identity: Identity
    code: dict[str, str] = field(default_factory=dict)
    """For each kernel, a digest of the spec without its search space."""

    @property
    def uses_torch(self) -> bool:
        return "torch" in sys.modules or any(name.split(".")[0] == "torch" for name in self.imports)


def load_spec(path: str, source: bytes) -> Spec:
    """Run ``source`` as the file at ``path``, whatever that file holds by now."""
    name = f"gpumon_spec_{''.join(c if c.isalnum() else '_' for c in Path(path).stem)}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    identity = Identity(Path(path), source)
    sys.path.insert(0, str(Path(path).parent))
    try:
        text = _decode(source, path)
        # Triton reads a kernel's text through linecache, which never refreshes an undated entry.
        lines = [f"{line}\n" for line in text.split("\n")]
        linecache.cache[path] = (len(text), None, lines, path)
        tree = ast.parse(text, path)
        seeding.seed()  # what is drawn here must come out the same in every worker
        exec(compile(tree, path, "exec", dont_inherit=True), module.__dict__)
    except BaseException as error:
        raise InputError(_users_traceback(error, path) + locate(error, path)) from error
    kernels, code = _kernels_in(module, path), SpecCode(tree, vars(module))
    digests = {kernel.name: code.digest_of(kernel) for kernel in kernels}
    return Spec(path, kernels, imported_names(tree), identity, digests)


def _users_traceback(error: BaseException, path: str) -> str:
    """Nothing, if one line of the spec tells all."""
    whole = traceback.TracebackException.from_exception(error)
    each: traceback.TracebackException | None = whole
    while each:
        each.stack[:] = [frame for frame in each.stack if not frame.filename.startswith(_MACHINERY)]
        each = each.__cause__ or each.__context__
    if isinstance(error, SyntaxError) and error.filename == path:
        return ""
    parts = [_CARETS.sub("", part) for part in whole.format() if not part.startswith("Traceback (")]
    if len(parts) <= 2 and parts[-1].count("\n") == 1:
        return ""
    parts = parts[:-1] if parts[-1].count("\n") == 1 else parts  # the last line repeats it
    cause = describe(error).partition("\n")[0][:200]
    return shorten(f"{Path(path).name} failed to load: {cause}\n{''.join(parts)}")


def _decode(source: bytes, path: str) -> str:
    if source.startswith((b"\xff\xfe", b"\xfe\xff")):  # as PowerShell and Notepad save it
        return source.decode("utf-16").replace("\r\n", "\n")
    try:
        return importlib.util.decode_source(source)
    except (SyntaxError, UnicodeDecodeError):
        try:
            source.decode()
        except UnicodeDecodeError as error:
            place = (path, source.count(b"\n", 0, error.start) + 1, 1, "")
            raise SyntaxError("this line is not UTF-8; save the file as UTF-8", place) from None
        raise


def _kernels_in(module: types.ModuleType, path: str) -> list[Kernel]:
    """Those that the spec defines, even under a name that it reuses, and those that it imports."""
    kernels: dict[str, Kernel] = {}
    named = {id(value) for value in vars(module).values()}
    for kernel in MARKED:
        if kernel.function.__module__ != module.__name__ and id(kernel.function) not in named:
            continue
        if kernels.setdefault(kernel.name, kernel) is not kernel:
            line = getattr(getattr(kernel.function, "__code__", None), "co_firstlineno", 1)
            raise InputError(f"{path}:{line}: two kernels are named {kernel.name}. Rename one.")
    if not kernels:
        raise InputError(
            f"{path}:1: the spec defines no kernel. "
            "Put @gpumon.kernel(space=...) on a function of (config, shape, device)."
        )
    return list(kernels.values())
