"""The files, versions and variables that a spec's results depend on."""

import ast
import contextlib
import functools
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gpumon import redact
from gpumon.worker.loaded_code import LoadedCode, digest, digest_of

__all__ = ["Identity", "digest", "imported_names"]

ABSENT, UNSET = "absent", "unset"
SPEC, SPACE = "the spec", "the search space"
CORES = "the number of cores"
THREADS = "$OMP_NUM_THREADS"
"""It is there even if unset, which shows that variables were looked at."""
_VARIABLES = re.compile(
    r"(?:OMP|GOMP|KMP|MKL|OPENBLAS|GOTO|BLIS|VECLIB|NUMEXPR|ONEDNN|DNNL|MALLOC)_\w+"
    r"|\w+_(?:NUM|MAX)_THREADS|ATEN_CPU_CAPABILITY|NPY_(?:DIS|EN)ABLE_CPU_FEATURES"
    r"|NUMBA_(?:THREADING_LAYER|OPT|DISABLE_JIT|BOUNDSCHECK|CPU_\w+)|XLA_FLAGS"
    r"|LD_PRELOAD|GLIBC_TUNABLES|PYTHON(?:MALLOC|OPTIMIZE|DEVMODE|TRACEMALLOC|_GIL|_JIT)"
    r"|CUDA_(?:LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MPS_ACTIVE_THREAD_PERCENTAGE)"
    r"|NVIDIA_TF32_OVERRIDE|CUBLAS(?:LT)?_WORKSPACE_\w+|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
    r"|HIP_(?:LAUNCH_BLOCKING|FORCE_DEV_KERNARG)|HSA_(?:OVERRIDE_GFX_VERSION|XNACK|ENABLE_SDMA)"
    r"|AMD_SERIALIZE_\w+|MIOPEN_FIND_MODE|TORCH_(?:BLAS_PREFER|CUDNN_V8_API)_\w+"
    r"|PYTORCH_(?:(?:CUDA_|HIP_)?ALLOC_CONF|NO_CUDA_MEMORY_CACHING|JIT|TUNABLEOP_(?:ENABLED|TUNING))"
    r"|TORCH(?:DYNAMO|_COMPILE)_DISABLE|TORCHINDUCTOR_(?:MAX_AUTOTUNE|COORDINATE|FREEZING|CPP_W)\w*"
    r"|TRITON_(?:DEBUG|F32_DEFAULT|DEFAULT_FP_FUSION|PTXAS_PATH|OVERRIDE_ARCH|KERNEL_OVERRIDE)"
    r"|DISABLE_(?:LLVM_OPT|PTXAS_OPT|MMA_V\d)|PTXAS_OPTIONS|(?:JIT)?BEAM|NOOPT|TC|TC_OPT"
)
# Read before the spec or a library can set any.
_AS_STARTED = {CORES: str(len(os.sched_getaffinity(0))), THREADS: UNSET} | {
    f"${name}": os.environ[name] for name in sorted(os.environ) if _VARIABLES.fullmatch(name)
}
_ENVIRONMENT = dict(os.environ)
_READ = re.compile(rb"""\b(?:getenv|environ(?:\.get|\.setdefault)?)[(\[]\s*["'](\w+)["']""")
_OF_THE_PLACE = re.compile(
    r"(?:GPUMON|SLURM|PBS|LSB|OMPI|PMI|MASTER|SSH|XDG|LC)_\w+|\w+_VISIBLE_DEVICES|\w*(?:RANK|JOB_?ID)"
    r"|\w+_(?:DIR|PATH|HOME)|(?:HOST|LOG)NAME|USER|TERM|COLUMNS|LINES|DISPLAY|LANG|TMPDIR"
)
_VARIABLE = "the variable "


def _value_of(name: str) -> str | None:
    """None for a path or a secret, which may change from day to day and bear on no result."""
    value = _ENVIRONMENT.get(name, UNSET)
    if "/" in value or _OF_THE_PLACE.fullmatch(name) or redact.may_reveal(name, value):
        return None
    return value if re.fullmatch(r"[\w.,+-]{1,11}", value) else digest(os.fsencode(value))[-12:]


def _variables_read(source: bytes, where: str) -> dict[str, str]:
    values = {name: _value_of(name) for name in map(bytes.decode, _READ.findall(source))}
    return {f"{_VARIABLE}{name} in {where}": value for name, value in values.items() if value}


def imported_names(tree: ast.AST, package: tuple[str, ...] = ()) -> set[str]:
    """Every dotted name that may be a module which this code imports, inside functions too."""
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            base = package[: len(package) - node.level + 1] if node.level else ()
            names.update(".".join(filter(None, (*base, node.module, a.name))) for a in node.names)
    return names


def _files_of(name: str, folder: Path) -> Iterator[Path]:
    """The files in ``folder`` that importing ``name`` would run."""
    for part in name.split("."):
        folder /= part
        yield from filter(Path.is_file, (folder / "__init__.py", folder.with_name(f"{part}.py")))


class Identity:
    """By name: a file's digest, a library's version, or a variable's value, as ``$NAME``.

    A file is named as from the search path if it is found there, so that another copy counts too.
    Make this before the spec is loaded.
    """

    def __init__(self, path: Path, source: bytes) -> None:
        self._path, self._source, self._code = path, source, LoadedCode(path)
        self._found = _AS_STARTED | _variables_read(source, SPEC)
        self._roots: list[Path] = []

    def at_start(self, imports: set[str], known: list[str]) -> dict[str, str]:
        """Once the spec is loaded. It includes how the ``known`` things stand now."""
        self._roots = [self._path.parent, *(Path(each).absolute() for each in sys.path)]
        self._found = _beside_the_spec(self._path, self._source, imports) | self._found
        self.news()
        now = {name: self._look_up(name) for name in known if name not in self._found}
        return self._found | {name: value for name, value in now.items() if value}

    def news(self) -> dict[str, str]:
        """What has been loaded since the last call, and the libraries that it imports."""
        news: dict[str, str] = {}
        for path, found in self._code.take_news().items():
            name = self._name_of(path)
            with contextlib.suppress(OSError):
                news |= _variables_read(path.read_bytes() if path.suffix == ".py" else b"", name)
            if self._found.get(name) != found:
                news[name] = found
                for library in _libraries_in(path) - self._found.keys():
                    if version := _installed_version(library):
                        news[library] = version
        self._found |= news
        return news

    def _name_of(self, path: Path) -> str:
        packages = (folder for folder in path.parents if not (folder / "__init__.py").exists())
        roots = [root for root in (*self._roots, next(packages, path)) if root in path.parents]
        names = sorted((str(path.relative_to(root)) for root in roots), key=len)
        return next((name for name in names if self._file_named(name) == path), str(path))

    def _file_named(self, name: str) -> Path | None:
        if found := next((root / name for root in self._roots if (root / name).is_file()), None):
            return found
        with contextlib.suppress(ImportError, ValueError):  # an editable install has its own finder
            package = importlib.util.find_spec(name.partition("/")[0].partition(".")[0])
            if package and package.has_location and package.origin:
                file = Path(package.origin).parents[bool(package.submodule_search_locations)] / name
                return file if file.is_file() else None
        return None

    def _look_up(self, name: str) -> str | None:
        if name.startswith("$"):
            return UNSET
        if name.startswith(_VARIABLE):
            return _value_of(name.split()[2])
        if "." not in name and "/" not in name:
            return _installed_version(name) if name.isidentifier() else None
        with contextlib.suppress(OSError):
            if file := self._file_named(name):
                return digest_of(file)
        return None if name.startswith("/") else ABSENT  # the former may have been temporary


def _libraries_in(path: Path) -> set[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        names = imported_names(ast.parse(path.read_bytes())) if path.suffix == ".py" else set()
        return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"gpumon"}
    return set()


def _beside_the_spec(path: Path, source: bytes, imports: set[str]) -> dict[str, str]:
    """The modules in the spec's folder that it may import, and the libraries that they use."""
    folder, local, libraries = path.parent, {}, {"torch", "triton"} & sys.modules.keys()
    pending, seen = set(imports), set()
    for name, module in list(sys.modules.items()):  # those loaded by importlib, or by a library
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file.startswith(str(folder / name.partition(".")[0])):
            pending.add(name)
    while pending:
        seen.add(name := pending.pop())
        top = name.partition(".")[0]
        files = [] if top == "gpumon" else list(_files_of(name, folder))
        if not files:
            libraries.add(top)
        for file in files:
            relative = file.relative_to(folder)
            if file != path and str(relative) not in local:
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    local[str(relative)] = digest(content := file.read_bytes())
                    pending |= imported_names(ast.parse(content), relative.parent.parts) - seen
    found = {"Python": platform.python_version(), SPEC: digest(source)}
    found.update(sorted(local.items()))
    for name in sorted(libraries - sys.stdlib_module_names - {"gpumon"}):
        if version := _version_of(name):
            found[name] = version
    return found


def _version_of(name: str) -> str | None:
    if version := getattr(sys.modules.get(name), "__version__", None):
        return str(version)
    return _installed_version(name)


@functools.cache
def _installed_version(name: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
