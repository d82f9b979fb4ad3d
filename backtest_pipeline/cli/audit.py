"""backtest audit"""

import json

import click


@click.command()
@click.argument("scripts", metavar="SCRIPT...", nargs=-1, required=True)
@click.option(
    "--data",
    multiple=True,
    required=True,
    metavar="FILE:TIME",
    help="A CSV, Parquet or .xlsx file that it reads, and its column of dates. Repeat for more.",
)
@click.option(
    "--output",
    required=True,
    metavar="NAME[:COLUMN]",
    help="The variable that holds the forecasts, or the file that it writes them to.",
)
@click.option(
    "--rolling",
    is_flag=False,
    flag_value=1,
    type=click.IntRange(min=1),
    metavar="[N]",
    help="Each period is forecast from the rows before it; with N, N periods at a time. "
    "Without this, all are forecast at once.",
)
@click.option(
    "--known",
    multiple=True,
    metavar="COLUMN",
    help="A column that is known ahead, such as a planned price. Repeat for more.",
)
@click.option(
    "--origin", metavar="DATE", help="The first date not known. By default the first forecast's."
)
@click.option("--python", metavar="PATH", help="The Python that has the script's libraries.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=600,
    metavar="SECONDS",
    help="How long one run may take. By default 600.",
)
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text")
def audit(
    scripts: tuple[str, ...],
    data: tuple[str, ...],
    output: str,
    rolling: int | None,
    known: tuple[str, ...],
    origin: str | None,
    python: str | None,
    timeout: float,
    output_format: str,
) -> None:
    """Find the line at which a script or notebook uses the future.

    It runs the script unedited, on copies of its data with other values from the origin on, and
    sees whether the forecasts move. Several scripts run in a row. Your files stay as they are,
    but whatever it sends to a database or a server, it sends in each run.

    \b
    backtest audit model.py --data sales.csv:date --output pred
    """
    from rich.console import Console

    from backtest_pipeline.auditing.targets.script.audit import audit_script
    from backtest_pipeline.cli import escape_control_characters

    with Console(stderr=True).status("Running it on the data as it is") as status:
        result = audit_script(
            scripts,
            data,
            output,
            rolling=rolling,
            known=known,
            origin=origin,
            python=python,
            timeout=timeout,
            progress=lambda runs: status.update(f"Run {runs + 1}"),
        )
    click.echo(
        json.dumps(result.to_json(), indent=2)
        if output_format == "json"
        else escape_control_characters(str(result))
    )
    click.get_current_context().exit(0 if result.verdict == "clean" else 1)
