"""The probe that enters an unmodified job, and what is needed to launch a job with it.

``site/`` goes first on the job's ``PYTHONPATH``. It runs in the job's own Python (3.9 or newer),
so it uses only the standard library, and gpumon never imports it. It reads these variables:

``GPUMON_PROBE``
    The path of a listening Unix socket, to which each process writes JSON lines.
``GPUMON_CONTROL``
    A JSON file of caps and requests for the job's own workers.
``GPUMON_REPLAY``
    A JSON Lines file of the candidates to answer or skip.
``GPUMON_WINNERS``
    Under ``--winners``, a JSON file of them.
``GPUMON_TUNE``
    Under ``--tune``, as JSON: where gpumon's ``cloudpickle`` is, and ``kernel`` and ``space``.
``GPUMON_INTERVAL``
    The seconds between readings of PyTorch's allocator.
"""

from pathlib import Path

SITE_FOLDER: Path = Path(__file__).resolve().parent / "site"
READING_SCRIPT: Path = SITE_FOLDER.with_name("read_inspection.py")

WORKER_VARIABLES: tuple[str, ...] = ("PARALLEL", "TORCHINDUCTOR_COMPILE_THREADS")
"""How many workers tinygrad and Inductor start. Triton's autotuner has none."""
