"""The files and versions that a spec's results depend on."""

import ast
import contextlib
import hashlib
import platform
import sys
from collections.abc import Iterator
from pathlib import Path


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()[:12]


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


def identity_of(path: Path, source: bytes, imports: set[str]) -> dict[str, str]:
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
    found = {"Python": platform.python_version(), "the spec": digest(source)}
    found.update(sorted(local.items()))
    for name in sorted(libraries - sys.stdlib_module_names - {"gpumon"}):
        if version := _version_of(name):
            found[name] = version
    return found


def _version_of(name: str) -> str | None:
    if version := getattr(sys.modules.get(name), "__version__", None):
        return str(version)
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
