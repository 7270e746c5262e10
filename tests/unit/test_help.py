import itertools
import shlex

import click
import pytest
from click.testing import CliRunner

from gpumon import cli
from gpumon.cli.examples import EXAMPLES


def commands(command=cli.gpumon, words=()):
    yield " ".join(words), command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            if not (inner := command.get_command(context, name)).hidden:
                yield from commands(inner, (*words, name))


def parse(arguments):
    """Checks every option and value, runs nothing, and returns the command's words."""
    command, context, words = cli.gpumon, None, []
    while True:
        context = command.make_context("gpumon", list(arguments), parent=context)
        if not isinstance(command, click.Group):
            return " ".join(words)
        start = next(i for i, each in enumerate(arguments) if command.get_command(context, each))
        name, command, arguments = command.resolve_command(context, arguments[start:])
        words.append(name)


def test_every_command_has_examples_and_shows_them_once():
    assert dict(commands()).keys() == EXAMPLES.keys()
    for words, examples in EXAMPLES.items():
        arguments = words.replace("ctl ", "ctl RUN ").split()
        shown = (
            CliRunner().invoke(cli.gpumon, [*arguments, "--help"], catch_exceptions=False).output
        )
        assert shown.count("Examples:") == 1
        assert all(f"gpumon {line}\n" in shown for line in examples)
        assert max(map(len, shown.splitlines())) <= 80, words


@pytest.mark.parametrize("words", EXAMPLES)
def test_each_example_parses(words):
    for line in EXAMPLES[words]:
        arguments = list(itertools.takewhile(">".__ne__, shlex.split(line)))
        assert parse([each for each in arguments if each != "--help"]).startswith(words)


def test_an_example_with_a_wrong_value_would_be_caught():
    with pytest.raises(click.BadParameter):
        parse(["ctl", "sweep", "set", "--max-rss", "much"])
