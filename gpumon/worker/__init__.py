"""Runs inside a worker: load a spec, check a candidate, time it.

Workers may run in the user's own Python, so this package needs only the standard library. Its
messages are plain dicts; ``gpumon.backend.messages`` gives their shapes.
"""

from typing import Any

STACK_SIGNAL = 40
"""Makes a worker write its stack. A real-time signal, which no library is likely to claim."""


def entry(*arguments: Any) -> None:
    """What spawn calls. The backend names this, and so need not import the rest."""
    from gpumon.worker.main import main

    main(*arguments)
