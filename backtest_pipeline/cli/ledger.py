"""backtest ledger"""

from pathlib import Path

import click

from backtest_pipeline.cli.options import study_argument


@click.command()
@study_argument
@click.option(
    "--compare",
    nargs=2,
    metavar="A B",
    help="Two entries side by side: each a model, a candidate or RUN/MODEL.",
)
@click.option("--metric", multiple=True, metavar="NAME", help="List these metrics.")
@click.option(
    "--format", "output_format", type=click.Choice(["table", "csv", "json"]), default="table"
)
def ledger(
    study_file: Path, compare: tuple[str, str] | None, metric: tuple[str, ...], output_format: str
) -> None:
    """List and compare everything that was tried."""
    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.formatting import format_count, format_metric_value
    from backtest_pipeline.launch.ledger import (
        build_ledger_table,
        compare_ledger_entries,
        get_ledger,
    )
    from backtest_pipeline.reporting.terminal import print_table

    study = load_study(study_file)
    if not (runs := get_ledger(study).read()):
        click.echo("The ledger is empty. Each `backtest run` adds to it.", err=True)
    elif compare:
        table = compare_ledger_entries(runs, compare)
        for entry in compare if output_format == "table" else ():
            cells = zip(table["what"], table[entry], strict=True)
            table[entry] = [
                cell if isinstance(cell, str) else format_metric_value(label, cell)
                for label, cell in cells
            ]
        print_table(table, output_format)
    else:
        table = build_ledger_table(runs, list(metric))
        table["at"] = table["at"].dt.tz_convert(study.timezone)
        print_table(table, output_format)
        if output_format == "table":
            candidate_count = table["candidate"][table["role"] == "candidate"].nunique()
            click.echo(
                f"\n{format_count(len(runs), 'run')}, {format_count(candidate_count, 'candidate')}."
            )
