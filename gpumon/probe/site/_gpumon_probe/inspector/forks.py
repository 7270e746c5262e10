"""A fork waits for the inspector, or the child could inherit an import that is half done."""

import _thread
import os

_PATIENCE_S = 5.0  # the thread that forks may hold a lock that the inspector waits for

held_off = _thread.RLock()


def _let_go() -> None:
    if held_off._is_owned():  # type: ignore[attr-defined]
        held_off.release()


os.register_at_fork(
    before=lambda: held_off.acquire(timeout=_PATIENCE_S),
    after_in_parent=_let_go,
    after_in_child=held_off._at_fork_reinit,  # type: ignore[attr-defined]
)
