import contextlib
import json
import re

import click

from gpumon.cli import completion, options
from gpumon.cli.report import warn_of_damage
from gpumon.errors import GpumonError, InputError
from gpumon.sources.opening import open_source
from gpumon.units import format_kernel, printable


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
    help="Exit with 1 if a kernel no longer works in B, or if it is slower in B by more than "
    "this percentage and by more than its noise.",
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
    if fail_slower is None:
        return
    for each in comparison.changes:
        if each.verdict in ("same", "noisy") and each.share and each.share > fail_slower:
            name = printable(format_kernel(each.group.kernel, each.group.shape))
            doubt = f"is {each.share:.1%} slower, but its noise is {each.noise or 0:.1%}"
            click.echo(f"gpumon: {name} {doubt}, so that does not count.", err=True)
    if failed := [each for each in comparison.changes if each.fails(fail_slower)]:
        worst, more = failed[0], f", and {len(failed) - 1:,} more" if failed[1:] else ""
        how = "no longer works" if worst.share is None else f"is {worst.share:.1%} slower"
        name = format_kernel(worst.group.kernel, worst.group.shape)
        raise GpumonError(f"Over --fail-slower {100 * fail_slower:g}%: {name} {how}{more}.")
    if comparison.mean_share is None:  # a check that compared nothing must not pass
        raise InputError("--fail-slower has nothing to check: no kernel was timed in both runs.")
