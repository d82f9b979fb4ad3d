"""The `backtest` command. Subcommands import their dependencies lazily, so help is fast."""

import gc
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import click

from backtest_pipeline.errors import InputError, WorkerDied, escape_control_characters


class _ErrorHandlingGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (InputError, WorkerDied) as error:
            click.echo(f"Error: {escape_control_characters(str(error))}", err=True)
            context.exit(2 if isinstance(error, InputError) else 1)


def start() -> None:
    """Run the command as the entry point of a process."""
    # Library objects are never freed, yet the collector would traverse them repeatedly during the
    # imports, and again at exit.
    gc.set_threshold(10_000)
    # On Windows, redirected output has a code page that lacks most of the names in users' data.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        main(prog_name="backtest")
    finally:
        gc.freeze()


@click.group(cls=_ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="backtest-pipeline")
def main() -> None:
    """Forecast backtests that use only what was known at the time.

    Exit status: 0 done, 1 a check, fold or gate failed, 2 bad input or a refusal.
    """


# Each subcommand is the function that is named after its module.
for _module in iter_modules(__path__):
    _command = getattr(import_module(f"{__name__}.{_module.name}"), _module.name, None)
    if isinstance(_command, click.Command):
        main.add_command(_command)
