"""``provenance.json``: how and where a run was started, as labelled lines of text."""

import contextlib
import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gpumon import redact
from gpumon.protocol.records import Job, Request
from gpumon.runlog.files import write_whole

FILE = "provenance.json"
_MAX_VALUE = 500
_VARIABLES = re.compile(
    r"(?:CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|CUDA_(?:DEVICE_ORDER|LAUNCH_BLOCKING|HOME)"
    r"|CUDA_(?:MODULE_LOADING|CACHE_\w+|MPS_\w+)|NVIDIA_TF32_OVERRIDE|CUBLAS_WORKSPACE_CONFIG"
    r"|ROCM_(?:PATH|HOME)|HSA_OVERRIDE_GFX_VERSION|HIP_FORCE_DEV_KERNARG"
    r"|(?:TRITON|TORCHINDUCTOR|HELION|PYTORCH_TUNABLEOP|MALLOC)_\w+"
    r"|PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF|PYTORCH_NO_CUDA_MEMORY_CACHING|TORCH_(?:LOGS|CUDA_ARCH_LIST)"
    r"|(?:OMP|MKL|OPENBLAS)_NUM_THREADS|PYTHONMALLOC|LD_PRELOAD"
    r"|(?:JIT)?BEAM(?:_\w+)?|IGNORE_BEAM_CACHE|PARALLEL|NOOPT|DEBUG|DEV|JIT|TC|TC_OPT|CACHELEVEL"
    r"|SLURM_(?:JOB_ID|ARRAY_JOB_ID|ARRAY_TASK_ID|JOB_PARTITION|PROCID)|(?:LOCAL_)?RANK|WORLD_SIZE"
)
_FILES = {
    "NVIDIA driver": "/sys/module/nvidia/version",
    "AMD driver": "/sys/module/amdgpu/version",
    "ROCm": "/opt/rocm/.info/version",
}
_LIBRARY = re.compile(
    r"(torch|triton|pytorch_triton\w*|tinygrad|helion|kernel_tuner)-(.+)\.dist-info"
)


def _text(path: str, most_bytes: int = 4096) -> str:
    try:
        with Path(path).open("rb") as file:
            return file.read(most_bytes).decode(errors="replace")
    except OSError:
        return ""


def _words(job: Job) -> list[str]:
    return [word.strip("'") for word in job.command.split()]


def _environment_of(job: Job | None) -> Mapping[str, str]:
    if job is None:
        return os.environ
    if job.pid:
        settings, inherited = _text(f"/proc/{job.pid}/environ", 1 << 20).split("\0"), {}
    else:
        settings, inherited = (
            _words(job)[1:] if job.command.startswith("env ") else [],
            {**os.environ},
        )
    return inherited | {
        n: value for n, is_set, value in (s.partition("=") for s in settings) if is_set
    }


def _libraries_of(job: Job, cwd: str, environment: Mapping[str, str]) -> dict[str, str]:
    """What is installed beside the job's program. A sweep's workers report their own."""
    program = next((word for word in _words(job) if word != "env" and "=" not in word), "")
    cwd = f"/proc/{job.pid}/cwd" if job.pid else cwd
    found = shutil.which(
        Path(cwd, program) if "/" in program else program, path=environment.get("PATH")
    )
    if not found or not re.fullmatch(r"python[\d.]*|torchrun|pytest", Path(found).name):
        return {}
    versions: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for folder in Path(found).parent.parent.glob("lib/python3*/site-packages"):
            names = map(_LIBRARY.fullmatch, os.listdir(folder))  # noqa: PTH208
            versions |= {name[1]: name[2] for name in names if name}
    return dict(sorted(versions.items()))


def gather(request: Request, version: str) -> dict[str, str]:
    """A variable's label is ``$NAME``. What cannot be told is left out."""
    job, environment = request.job, _environment_of(request.job)
    is_typed = sys.argv[1:2] in (["tune"], ["run"], ["attach"])
    cpu = re.search(r"^model name\s*: (.+)", _text("/proc/cpuinfo"), re.MULTILINE)
    facts = {
        "command": redact.shown(["gpumon", *sys.argv[1:]]) if is_typed else "",
        "job": job.command if job else "",
        "spec": "" if job else request.spec or "the default suite",
        "folder": request.cwd,
        "interpreter": "" if job else request.python,
        "gpumon": version,
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "CPU": f"{cpu[1]} × {os.cpu_count()}" if cpu else "",
        **{label: _text(path).strip() for label, path in _FILES.items()},
        **(_libraries_of(job, request.cwd, environment) if job else {}),
    }
    secrets = redact.Secrets()
    secrets.learn_variables(environment)
    variables = {
        f"${name}": secrets.hide(environment[name])[:_MAX_VALUE]
        for name in sorted(filter(_VARIABLES.fullmatch, environment))
        if not redact.is_named(name, environment[name])
    }
    known = {label: text for label, text in facts.items() if text} | variables
    return {label: text.encode(errors="replace").decode() for label, text in known.items()}


def store(run: Path, facts: Mapping[str, str]) -> None:
    with contextlib.suppress(OSError):  # a run is worth more than its description
        write_whole(run / FILE, msgspec.json.format(msgspec.json.encode(facts)) + b"\n")
