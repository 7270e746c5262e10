"""Runs inside a worker: load a spec, check a candidate, time it.

Workers may run in the user's own Python, so this package needs only the standard library. Its
messages are plain dicts; ``gpumon.backend.sweep.messages`` gives their shapes.
"""

from typing import Any

# Real-time signals, which no library that a spec imports is likely to claim.
STACK_SIGNAL = 40
"""Makes a worker write its stack."""
LAST_STACK_SIGNAL = 41
"""Makes a worker write its stack, and die."""


def entry(*arguments: Any) -> None:
    """What spawn calls. The backend names this, and so need not import the rest."""
    from gpumon.worker.main import main

    main(*arguments)
