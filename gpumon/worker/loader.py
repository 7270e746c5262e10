"""Loading a spec, and recording what it was loaded from."""

import ast
import contextlib
import hashlib
import importlib.util
import linecache
import platform
import random
import sys
import types
from dataclasses import dataclass
from pathlib import Path

from gpumon.errors import InputError
from gpumon.spec import MARKED, Kernel
from gpumon.worker.failures import locate


@dataclass(frozen=True)
class Spec:
    path: str
    source: bytes
    kernels: list[Kernel]
    imports: set[str]

    def identity(self) -> dict[str, str]:
        """The files and versions that the results depend on."""
        found = {"Python": platform.python_version(), "the spec": digest(self.source)}
        folder = Path(self.path).parent
        local = set()
        for name, module in list(sys.modules.items()):
            file = Path(getattr(module, "__dict__", {}).get("__file__") or "/")
            top = name.partition(".")[0]
            if folder / top in (file.parent / file.stem, *file.parents) and top != "gpumon":
                local.add(top)
                if file != Path(self.path):
                    with contextlib.suppress(OSError):
                        found[str(file.relative_to(folder))] = digest(file.read_bytes())
        libraries = self.imports | ({"torch", "triton"} & sys.modules.keys())
        for name in sorted(libraries - local - sys.stdlib_module_names - {"gpumon"}):
            if version := _version_of(name):
                found[name] = version
        return found


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()[:12]


def _version_of(name: str) -> str | None:
    if version := getattr(sys.modules.get(name), "__version__", None):
        return str(version)
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def load_spec(path: str, source: bytes) -> Spec:
    """Run ``source`` as the file at ``path``, whatever that file holds by now."""
    name = f"gpumon_spec_{''.join(c if c.isalnum() else '_' for c in Path(path).stem)}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    sys.path.insert(0, str(Path(path).parent))
    try:
        text = _decode(source, path)
        # Triton reads a kernel's text through linecache, which never refreshes an undated entry.
        lines = [f"{line}\n" for line in text.split("\n")]
        linecache.cache[path] = (len(text), None, lines, path)
        tree = ast.parse(text, path)
        random.seed(0)  # a space drawn with `random` must come out the same in every worker
        exec(compile(tree, path, "exec", dont_inherit=True), module.__dict__)
    except BaseException as error:
        raise InputError(locate(error, path)) from error
    finally:
        random.seed()
    return Spec(path, source, _kernels_in(module, path), _imports_in(tree))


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


def _imports_in(tree: ast.AST) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}
