"""The command tree, and how errors end a command."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import rlfeed
from rlfeed.cli import looking, storing
from rlfeed.cli.printing import complain
from rlfeed.errors import ConfigError, Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    storing.shard,
    looking.inspect,
    looking.check,
    looking.profile,
    storing.export,
    storing.verify,
    storing.gc,
):
    app.command()(command)
app.add_typer(storing.cache, name="cache")


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Offline reinforcement-learning data, from wherever it was recorded to the trainer."""
    if version:
        print(rlfeed.__version__)
        raise typer.Exit


def main() -> None:
    """Exits with 1 for bad data or a failed check, and with 2 for bad usage."""
    try:
        app(prog_name="rlfeed")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Error, OSError) as error:
        complain(f"Error: {error}")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
