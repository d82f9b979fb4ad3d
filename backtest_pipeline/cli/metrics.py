"""backtest metrics"""

from pathlib import Path

import click

from backtest_pipeline.cli.options import out_option, study_argument
from backtest_pipeline.errors import InputError


@click.command()
@study_argument
@out_option
@click.option("--by", multiple=True, metavar="SLICE", help="Such as horizon, or series,origin.")
@click.option("--where", multiple=True, metavar="SLICE=VALUE", help="Keep these rows only.")
@click.option("--metric", multiple=True, metavar="NAME", help="Show these metrics only.")
@click.option("--equal-weight", is_flag=True, help="Average over series, not over rows.")
@click.option(
    "--format", "output_format", type=click.Choice(["table", "csv", "json"]), default="table"
)
def metrics(
    study_file: Path,
    out: Path | None,
    by: tuple[str, ...],
    where: tuple[str, ...],
    metric: tuple[str, ...],
    equal_weight: bool,
    output_format: str,
) -> None:
    """Slice the last run's errors."""
    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.evaluation.slicing.scored_rows import compute_metrics
    from backtest_pipeline.launch.stored_results import read_forecasts, read_totals
    from backtest_pipeline.reporting.output_files import get_default_output_directory
    from backtest_pipeline.reporting.terminal import print_table

    study = load_study(study_file)
    forecasts, covariates = read_forecasts(out := out or get_default_output_directory(study), study)
    table = compute_metrics(
        forecasts,
        study,
        _split_names(by) or "model",
        _parse_conditions(where),
        metrics=_split_names(metric) or None,
        equal_weight=equal_weight,
        covariates=covariates,
        totals=read_totals(out),
    )
    print_table(table, output_format)
    failed = set(forecasts["model"][forecasts["fallback"]].unique()) & set(table["model"])
    for model in sorted(failed):
        click.echo(f"{model!r} has no figures where it failed. The report says why.", err=True)


def _split_names(arguments: tuple[str, ...]) -> list[str]:
    return [name.strip() for argument in arguments for name in argument.split(",")]


def _parse_conditions(arguments: tuple[str, ...]) -> dict[str, list[str]]:
    conditions: dict[str, list[str]] = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals:
            raise InputError(f'--where takes SLICE=VALUE, such as horizon=7, not "{argument}".')
        conditions.setdefault(name, []).append(value)
    return conditions
