"""Runs the probe's and the worker's tests on the oldest and the newest libraries that we allow.

    python tests/versions.py [oldest] [newest] [--folder DIR] [-- OPTIONS FOR PYTEST]

It needs uv. Each set gets an environment of about 6 GB in DIR, which a later run updates.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIBRARIES = ("torch", "triton", "tinygrad")
TESTS = (
    "tests/process/test_probe_tuners.py",
    "tests/process/test_probe_pools.py",
    "tests/process/test_misfits.py",
    "tests/process/test_triton.py",
    "tests/process/test_decorated_kernels.py",
    "tests/process/test_tune_job.py",
    "tests/process/test_winners.py",
    "tests/cuda/test_cuda_jobs.py",
    "tests/cuda/test_cuda_sweeps.py",
    "tests/cuda/test_cuda_tuned_jobs.py",
    "tests/cuda/test_cuda_winners.py",
)


def floors():
    """As pyproject.toml states them, each with its latest patch."""
    stated = (ROOT / "pyproject.toml").read_text()
    return [f"{name}=={re.search(rf'{name}>=([0-9.]+)', stated)[1]}.*" for name in LIBRARIES]


def passes(name, folder, options):
    python = folder / name / "bin" / "python"
    subprocess.run(
        ["uv", "venv", "-q", "--seed", "--allow-existing", "-p", sys.executable, folder / name],
        check=True,
    )
    newest = [f"--upgrade-package={each}" for each in LIBRARIES]
    wanted = ["-e", f"{ROOT}[tune,test]", *(floors() if name == "oldest" else newest)]
    subprocess.run(["uv", "pip", "install", "-q", "-p", python, *wanted], check=True)
    listed = subprocess.check_output(["uv", "pip", "freeze", "-q", "-p", python], text=True)
    versions = [each for each in listed.split() if each.partition("==")[0] in LIBRARIES]
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    command = [python, "-m", "pytest", "-q", *TESTS, *options]
    code = subprocess.run(command, cwd=ROOT, env={**os.environ, "PATH": path}).returncode
    print(f"{name} ({', '.join(versions)}): {'FAILED' if code else 'passed'}", flush=True)
    return not code


def main():
    own = sys.argv[1 : sys.argv.index("--") if "--" in sys.argv else None]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="oldest|newest")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/gpumon-versions")
    given = parser.parse_args(own)
    if unknown := set(given.sets) - {"oldest", "newest"}:
        parser.error(f"there is no set {unknown.pop()}")
    options, folder = sys.argv[len(own) + 2 :], given.folder.resolve()
    results = [passes(name, folder, options) for name in given.sets or ("oldest", "newest")]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
