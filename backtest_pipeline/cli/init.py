"""backtest init"""

import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from backtest_pipeline.cli import escape_control_characters
from backtest_pipeline.errors import InputError

_DATE_ORDERS = click.Choice(["day_first", "month_first", "year_first"])
_AGGREGATIONS = click.Choice(["sum", "mean", "min", "max", "first", "last", "count"])


def _parse_horizon(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--example", metavar="NAME", help="rides (the default), energy, retail or live.")
@click.option("--from", "file", metavar="FILE", help="Your own data: a file, folder or glob.")
@click.option("--available-after", metavar="DURATION", help="The delay after a period's end.")
@click.option("--available-at", metavar="COLUMN", help="The column of publication times.")
@click.option(
    "--available", type=click.Choice(["from_file_name"]), help="For a folder of dated exports."
)
@click.option("--timezone", metavar="ZONE", help="Such as Europe/Zurich.")
@click.option("--target", metavar="COLUMN", help="The column to forecast.")
@click.option("--wide", metavar="NAME", help="The values' name, in a wide table.")
@click.option("--series", metavar="COLUMN", multiple=True, help="Names a series. Repeatable.")
@click.option("--time", metavar="COLUMN", help="The column of dates.")
@click.option("--time-of-day", metavar="COLUMN", help="The hour, where --time is only the date.")
@click.option(
    "--dated", type=click.Choice(["start", "end"]), help="Which end of a period --time is."
)
@click.option("--frequency", metavar="DURATION", help='Such as "1 hour".')
@click.option(
    "--rows", type=click.Choice(["events", "periods"]), help="events: a log, such as receipts."
)
@click.option("--aggregate", type=_AGGREGATIONS, help="How to combine rows into a period.")
@click.option(
    "--absent", type=click.Choice(["0", "null"]), help="What a period without a row means."
)
@click.option(
    "--known-ahead",
    metavar="COLUMN=DURATION",
    multiple=True,
    help="A planned column and its notice. Repeatable.",
)
@click.option("--where", metavar="COLUMN=VALUE", multiple=True, help="Keep these rows. Repeatable.")
@click.option("--first-period", metavar="DATE", help="The date of period 1, as in d_1.")
@click.option(
    "--horizon", type=_parse_horizon, metavar="LENGTH", help='How far to forecast: 7, or "1 day".'
)
@click.option("--every", metavar="SCHEDULE", help='The origins, such as "Monday 06:00".')
@click.option("--first-origin", "from", metavar="DATE", help="The origins' first day.")
@click.option("--last-origin", "to", metavar="DATE", help="The origins' last day.")
@click.option("--ignore", metavar="COLUMN", multiple=True, help="Leave it out. Repeatable.")
@click.option("--text", metavar="COLUMN", multiple=True, help="A column of codes. Repeatable.")
@click.option("--missing", metavar="SIGN", multiple=True, help="Stands for no value. Repeatable.")
@click.option("--date-order", type=_DATE_ORDERS, help="For dates such as 01/02/2025.")
@click.option("--decimal", type=click.Choice([".", ","]), help="For numbers such as 1,234.")
@click.option("--sheet", metavar="NAME", help="The workbook's sheet to read.")
@click.option("--encoding", metavar="NAME", help="Such as cp1251.")
def init(directory: Path, example: str | None, file: str | None, **options: Any) -> None:
    """Write DIR/study.yaml: an example, or a study of your own file.

    With --from, it works out everything from the file except when the values become known. Say
    that with an --available option, or answer when asked. The other options correct its guesses.
    """
    from backtest_pipeline.config.json_schema import add_schema

    explicit_options = {key: value for key, value in options.items() if value not in (None, ())}
    if file is None:
        if explicit_options:
            raise InputError("Those options describe your own data. Name it with --from FILE.")
        from backtest_pipeline.examples.write import write_example

        study_file = write_example(example or "rides", directory)
    elif example is not None:
        raise InputError("Give --example or --from, not both.")
    else:
        study_file = _write_inferred_study(directory, file, explicit_options)
    add_schema(study_file)
    command = shlex.join(["backtest", "run", str(study_file)])
    click.echo(escape_control_characters(f"Wrote {study_file}. Next: {command}"))


def _write_inferred_study(directory: Path, file: str, explicit_options: dict[str, Any]) -> Path:
    from backtest_pipeline.inference.proposal import propose_for_file
    from backtest_pipeline.inference.study_text import format_proposal
    from backtest_pipeline.reporting.plan import format_overview

    study_file = directory / "study.yaml"
    if os.path.lexists(study_file):
        raise InputError(f"{directory} already holds study.yaml. Choose another folder.")
    try:
        proposal = propose_for_file(
            file,
            _to_study_keys(explicit_options, directory),
            _read_answer if _is_interactive() else None,
        )
    except InputError as error:
        raise InputError(_translate_keys_to_options(str(error))) from None
    text = format_proposal(proposal, directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with study_file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"{directory}: cannot write the study: {error.strerror}.") from None
    click.echo(
        escape_control_characters(f"{text}\n{format_overview(proposal.archive, proposal.plan)}")
    )
    return study_file


def _to_study_keys(options: dict[str, Any], directory: Path) -> dict[str, Any]:
    keys: dict[str, Any] = options | {"name": directory.resolve().name}
    if "absent" in options:
        keys["absent"] = 0 if options["absent"] == "0" else None
    for key in options.keys() & {"known_ahead", "where"}:
        keys[key] = {}
        for column, equals, value in (pair.partition("=") for pair in options[key]):
            if not equals:
                raise InputError(f'`{key}` takes a column and a value, as in "{column}=...".')
            previous_values = keys[key].get(column, [])
            keys[key][column] = [*previous_values, value] if key == "where" else value
    return keys


def _is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _read_answer(question: str, default: str | None, parse: Callable[[str], Any]) -> Any:
    prompt = escape_control_characters(question if default is None else f"{question} [{default}]")
    while True:
        answer = click.prompt(prompt, default, show_default=False, prompt_suffix=" ")
        try:
            return parse(answer.strip())
        except (ValueError, InputError) as error:
            click.echo(escape_control_characters(str(error)))


def _translate_keys_to_options(message: str) -> str:
    """Return `message` with study keys replaced by the options of `init`."""
    options = {parameter.name: parameter.opts[0] for parameter in init.params}

    def format_option(match: re.Match[str]) -> str:
        if match[1] not in options:
            return match[0]
        return shlex.join([options[match[1]], *filter(None, [(match[2] or "").strip('"')])])

    message = re.sub(r"^study: | on the source|the source's (?=`)", "", message)
    return re.sub(r"`(\w+)(?:: ([^`{]+))?`", format_option, message)
