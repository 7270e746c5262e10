"""The ``gpumon`` command. Each subcommand has a file, which is imported only when it is run."""

import errno
import io
import os
import signal
import sys
from importlib import import_module

import click
from click.shell_completion import add_completion_class

from gpumon.cli import completion
from gpumon.cli.examples import add_examples
from gpumon.errors import GpumonError
from gpumon.units import printable
from gpumon.version import VERSION

_MODULES = {
    **{name: name for name in ("attach", "ctl", "doctor", "export", "report", "reproduce")},
    **{name: name for name in ("resume", "run", "tune", "compare", "annotate", "delete", "serve")},
    **{name: name for name in ("completion", "desktop", "watch", "logs")},
    "list": "list_runs",
    "slurm-task": "slurm_task",
    "open": "open_app",
}


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in _MODULES:
            return None
        command: click.Command = import_module(f"gpumon.cli.{_MODULES[name]}").command
        add_examples(command, name)
        return command


@click.group(
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    cls=_Commands,
)
@click.version_option(VERSION)
@click.pass_context
def gpumon(context: click.Context) -> int | None:
    """Tune GPU kernels in isolated workers, and watch and cap their memory.

    With no command, opens the app.
    """
    if context.invoked_subcommand:
        return None
    from gpumon.cli.open_app import show_window

    return show_window()


add_examples(gpumon, "")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale must not cost the result
    add_completion_class(completion.Bash)
    try:
        code = gpumon.main(prog_name="gpumon", standalone_mode=False) or 0
        if sys.stdout:  # it may have been closed before we began
            sys.stdout.flush()
    except GpumonError as error:
        click.echo(f"gpumon: {printable(str(error))}", err=True)
        code = error.exit_code
    except click.ClickException as error:
        click.echo(f"gpumon: {' '.join(error.format_message().split())}", err=True)
        if context := getattr(error, "ctx", None):
            click.echo(f"See: {context.command_path} --help", err=True)
        code = error.exit_code
    except click.Abort as abort:
        code = 1
        if isinstance(abort.__cause__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # only this ends a shell's loop too
            signal.raise_signal(signal.SIGINT)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 1
        if error.errno != errno.EPIPE:  # as with `| head`
            click.echo(f"gpumon: Cannot write the output: {error.strerror}.", err=True)
    sys.exit(code)
