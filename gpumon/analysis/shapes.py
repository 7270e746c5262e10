"""A word for what a series looks like while it does not leak."""

from typing import Literal

from gpumon.analysis.envelope import Envelope

Shape = Literal[
    "too early",
    "steady",
    "warming up",
    "levelling off",
    "step",
    "spikes",
    "sawtooth",
    "falling",
    "leak",
]


def describe(envelope: Envelope) -> Shape:
    return "steady"
