"""Reading the kernel's small files. One that is missing or refused reads as empty."""

from pathlib import Path


def read_bytes(path: str | Path) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (making a Path costs more)
            return file.read()
    except OSError:
        return b""


def read_text(path: str | Path) -> str:
    return read_bytes(path).decode(errors="replace").strip()


def read_number(path: str | Path) -> int | None:
    content = read_bytes(path).strip()
    return int(content) if content.isdigit() else None


def read_stat(folder: str) -> list[bytes]:
    """The fields of a process's or a thread's ``stat``, from its state on."""
    return read_bytes(f"{folder}/stat").rpartition(b")")[2].split()


def field(content: bytes, name: bytes) -> int | None:
    """The number on the line that starts with ``name``, in bytes if it is given in kB."""
    start = (b"\n" + content).find(b"\n" + name)
    words = content[start + len(name) : start + len(name) + 64].partition(b"\n")[0].split()
    if start < 0 or not words or not words[0].isdigit():
        return None
    return int(words[0]) * (1024 if words[-1] == b"kB" else 1)
