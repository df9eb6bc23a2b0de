"""Runs the `ptekit` command in this process."""

import json

from click.testing import CliRunner

from ptekit.frontend.cli import commands


def invoke(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


def result_of(*arguments):
    """Runs a command that must succeed, and returns its `--json` output, parsed."""
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def assert_refused(cause, *arguments):
    """Asserts that a command exits with status 2, and that its message contains `cause`."""
    result = invoke(*arguments)
    assert result.exit_code == 2 and cause in result.stderr, result.output
