"""Replacing a pool's worker between two tasks, without changing what any task returns.

A worker that is due to retire first gets a successor: a fork of its ``keeper``, or failing that a
``spare`` from the pool. In the ``handover`` the two compare their ``settings`` and ``variables``.
The worker leaves only if each difference can be handed on, or is one that no code ``uses``.
"""

from __future__ import annotations


class Obstacle(Exception):
    """Why a worker stays: a clause that follows "because", and the code of what would help."""

    def __init__(self, why: str, remedy: str = "opt_in") -> None:
        super().__init__(why, remedy)
        self.why, self.remedy = why, remedy


class Unsettled(Obstacle):
    """One that usually passes by the next task, and so is not reported the first time."""
