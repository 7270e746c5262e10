import contextlib
import json
import re
from typing import TYPE_CHECKING

import click

from gpumon.cli import completion, options
from gpumon.cli.report import warn_of_damage
from gpumon.errors import GpumonError, InputError
from gpumon.sources.opening import open_source
from gpumon.units import format_kernel, printable

if TYPE_CHECKING:
    from gpumon.views.comparison import Change, Comparison


def _parse_share(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)\s*%?", text.strip())):
        raise InputError(f"{text!r} is not a percentage. Write it like 5 or 2.5%.")
    return float(match[1]) / 100


@click.command("compare")
@click.argument("a", shell_complete=completion.sources)
@click.argument("b", shell_complete=completion.sources)
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
@click.option(
    "--fail-slower",
    type=options.Parsed("PERCENT", _parse_share),
    help="Exit with 1 if B lacks a kernel or shape of A, or has no working config for it, or is "
    "slower by more than this percentage and by more than its noise. Where the searches differ, "
    "the configs that both tried are compared.",
)
def command(a: str, b: str, as_json: bool, fail_slower: float | None) -> None:
    """Compare run B with run A.

    This shows how their best times, failures, memory and environments differ.
    """
    from gpumon.views.comparison import Comparison

    with contextlib.closing(open_source(a)) as first, contextlib.closing(open_source(b)) as second:
        comparison = Comparison(first, second)
    warn_of_damage(first)
    warn_of_damage(second)
    if as_json:
        click.echo(json.dumps(comparison.document(), indent=2))
    else:
        from gpumon.cli.tables import print_comparison

        print_comparison(comparison)
    if fail_slower is not None:
        damaged = [name for name, each in (("A", first), ("B", second)) if each.damage.losses]
        _check(comparison, fail_slower, damaged)


def _check(comparison: "Comparison", most: float, damaged: list[str]) -> None:
    """It passes only if all that A timed was held against B, and was no slower there."""
    for each in comparison.changes:
        if each.verdict in ("same", "noisy") and each.share and each.share > most:
            doubt = f"is {each.share:.1%} slower, but its noise is {each.noise or 0:.1%}"
            click.echo(f"gpumon: {_name(each)} {doubt}, so that does not count.", err=True)
    faults = [
        f"{_name(each)} is {each.share:.1%} slower"
        if each.verdict == "slower"
        else f"{_name(each)} no longer works"
        for each in comparison.changes
        if each.fails(most)
    ]
    lacks = [f"B lacks {_name(each)}" for each in comparison.lacking]
    unknown = [
        f"{_name(each)} has no {'config in common' if each.common == 0 else 'time in B'}"
        for each in comparison.changes
        if each.is_unknown
    ]
    if faults or (lacks and comparison.mean_share is not None):
        raise GpumonError(f"Over --fail-slower {100 * most:g}%: {_first_of(faults + lacks)}.")
    if damaged:
        raise GpumonError(f"--fail-slower cannot pass, since {damaged[0]} is damaged.")
    if comparison.mean_share is None:
        cause = _first_of(unknown + lacks or ["no kernel was timed in both runs"])
        raise InputError(f"--fail-slower has nothing to check: {cause}.")
    if unknown:
        raise InputError(f"--fail-slower cannot check all of A: {_first_of(unknown)}.")


def _name(change: "Change") -> str:
    return printable(format_kernel(change.group.kernel, change.group.shape))


def _first_of(texts: list[str]) -> str:
    return texts[0] + (f", and {len(texts) - 1:,} more" if texts[1:] else "")
