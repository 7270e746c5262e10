"""Tab completion. Click does the work; a parameter names what it offers in ``shell_complete``."""

import os
import re
import sys
from collections.abc import Callable, Container, Mapping
from functools import partial

import click
from click import shell_completion
from click.shell_completion import CompletionItem

from gpumon.units import printable

_Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


class Bash(shell_completion.ShellComplete):
    """Click's own script offers values or files, never both, and fails after ``=`` or ``:``.

    Users have saved this script in a file, so the variables that it sets must still be read.
    """

    name = "bash"
    source_template = """\
%(complete_func)s() {
    local kind value
    COMPREPLY=()
    while IFS=, read -r kind value; do
        case $kind in
            plain) COMPREPLY+=("$value") ;;
            file | dir)
                compopt -o filenames 2>/dev/null
                while IFS= read -r value; do
                    COMPREPLY+=("$value")
                done < <(compgen -"${kind:0:1}" -- "$2") ;;
        esac
    done < <(COMP_TYPED=${COMP_LINE:0:COMP_POINT} COMP_LAST=$2 %(complete_var)s=bash_complete \\
        "${1/#\\~/$HOME}" 2>/dev/null)
}
complete -F %(complete_func)s %(prog_name)s
"""

    def get_completion_args(self) -> tuple[list[str], str]:
        # With a letter added, the last word is the one being typed even when it is empty.
        _, *words, last = shell_completion.split_arg_string(os.environ["COMP_TYPED"] + "x")
        return words, last[:-1]

    def format_completion(self, item: CompletionItem) -> str:
        """Bash replaces only what follows the last colon."""
        head, colon, tail = self.get_completion_args()[1].rpartition(":")
        is_split = colon and os.environ["COMP_LAST"] == tail
        done = head.rpartition("=")[2] + colon if is_split else ""
        return f"{item.type},{str(item.value).removeprefix(done)}"


def offer(values: Callable[[], Mapping[str, str]], path: str | None = None) -> _Completer:
    """Values, each with what to show beside it, and paths of a kind: ``file`` or ``dir``."""

    def complete(context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
        items = [
            CompletionItem(value, help=" ".join(printable(about).split())[:80] or None)
            for value, about in values().items()
            # An id is read from a folder that may be a stranger's, and goes on a command line.
            if value.startswith(typed) and re.fullmatch(r"[\w+.:-]+", value)
        ]
        return [*items, CompletionItem(typed, type=path)] if path else items

    return complete


def words(*values: str) -> _Completer:
    return offer(lambda: dict.fromkeys(values, ""))


def _runs(states: Container[str] | None = None) -> dict[str, str]:
    from gpumon.runlog.home import list_runs
    from gpumon.runlog.labels import name_of

    return {
        folder.meta.id: f"{summary.state}: {name_of(folder, summary)}"
        for folder, summary in list_runs()
        if states is None or summary.state in states
    }


def runs_that_are(states: Container[str]) -> _Completer:
    return offer(partial(_runs, states), "dir")


def _jobs() -> dict[str, str]:
    from gpumon.launch.jobs import attachable

    found = attachable() if sys.platform == "linux" else []
    return {str(job.pid): job.command for job in found if job.hint}


files, sources, jobs = offer(dict, "file"), offer(_runs, "file"), offer(_jobs)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that gives a shell tab completion."""
    root = context.find_root().command
    shell_completion.shell_complete(root, {}, "gpumon", "_GPUMON_COMPLETE", f"{shell}_source")
