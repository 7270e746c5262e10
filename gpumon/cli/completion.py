"""Tab completion. Click knows the commands and options, and this adds their values."""

import contextlib
import os
import sys
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path

import click
from click import shell_completion
from click.shell_completion import CompletionItem

from gpumon import kernels
from gpumon.units import printable

_VARIABLE = "_GPUMON_COMPLETE"
_Offers = dict[str, str]
"""Values, and what to show beside each."""


class _Bash(shell_completion.ShellComplete):
    """Click's own script offers values or files, never both, and fails after ``=`` or ``:``."""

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


class _WholeWords(shell_completion.ShellComplete):
    """Zsh and fish replace the whole of ``--device=in``, and click offers only the value."""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        items = super().get_completions(args, incomplete)
        option, equals, _ = incomplete.partition("=")
        for item in items:
            if equals and option.startswith("-") and item.type == "plain":
                item.value = f"{option}={item.value}"
        return items


class _Zsh(_WholeWords, shell_completion.ZshComplete):
    pass


class _Fish(_WholeWords, shell_completion.FishComplete):
    pass


def _runs(states: Container[str] | None = None) -> _Offers:
    from gpumon.runlog.about import label_of
    from gpumon.runlog.home import list_runs

    return {
        folder.meta.id: f"{summary.state}: {label_of(folder).name or summary.name or folder.name}"
        for folder, summary in list_runs()
        if states is None or summary.state in states
    }


def _live_runs() -> _Offers:
    from gpumon.protocol.records import LIVE_STATES

    return _runs(LIVE_STATES)


def _jobs() -> _Offers:
    if sys.platform != "linux":
        return {}
    from gpumon.launch.jobs import attachable

    return {str(job.pid): job.command for job in attachable() if job.hint}


def _programs() -> _Offers:
    names: list[str] = []
    for folder in os.get_exec_path():
        with contextlib.suppress(OSError):
            names += (path.name for path in Path(folder).iterdir())
    return dict.fromkeys(sorted(names), "")


def _words(text: str) -> Callable[[], _Offers]:
    return lambda: dict.fromkeys(text.split(), "")


# By "COMMAND PARAMETER", or by a parameter alone: its values, and the kind of path that serves too.
_VALUES: dict[str, tuple[Callable[[], _Offers], str | None]] = {
    "ctl run": (_live_runs, "dir"),
    "resume run": (partial(_runs, ("stopped", "failed", "interrupted")), "dir"),
    "run command": (_programs, "file"),
    **dict.fromkeys(("run", "runs", "source", "sources", "a", "b"), (_runs, "file")),
    "spec": (kernels.BUILT_IN.copy, "file"),
    "pid": (_jobs, None),
    "python": (dict, "file"),
    "device": (_words("auto cpu cuda interpreter"), None),
    "target": (_words("cuda:80 cuda:86 cuda:89 cuda:90 cuda:100 hip:gfx90a hip:gfx942"), None),
}


def _offer(key: str, context: click.Context, typed: str) -> list[CompletionItem]:
    values, path = _VALUES[key]
    wants_path_only = key == "run command" and (context.params.get("command") or not typed)
    items = [
        CompletionItem(value, help=" ".join(printable(about).split())[:80] or None)
        for value, about in ({} if wants_path_only else values()).items()
        # An id is read from a run's folder, which may be a stranger's, and goes on a command line.
        if value.startswith(typed) and all(each.isalnum() or each in "+-.:_" for each in value)
    ]
    return [*items, CompletionItem(typed, type=path)] if path else items


def add_values(command: click.Command) -> None:
    for parameter in command.params:
        for key in (f"{command.name} {parameter.name}", str(parameter.name)):
            if key in _VALUES:
                vars(parameter)["shell_complete"] = partial(_offer, key)
                break


for _shell in (_Bash, _Zsh, _Fish):
    shell_completion.add_completion_class(_shell)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that gives a shell tab completion."""
    root = context.find_root().command
    shell_completion.shell_complete(root, {}, "gpumon", _VARIABLE, f"{shell}_source")
