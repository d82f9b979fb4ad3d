"""backtest explain"""

from pathlib import Path

import click

from backtest_pipeline.cli.options import out_option, study_argument


@click.command()
@study_argument
@click.option("--series", metavar="NAME", help="By default, the one with the largest error.")
@click.option("--origin", metavar="TIME", help="By default, the newest that has its actuals.")
@click.option("--model", metavar="NAME", help="By default, the best of the last run.")
@click.option("--all", "show_all_periods", is_flag=True, help="Show every period, however many.")
@click.option("--audit/--no-audit", default=True, help="Check the model for leaks (default).")
@out_option
def explain(
    study_file: Path,
    series: str | None,
    origin: str | None,
    model: str | None,
    show_all_periods: bool,
    audit: bool,
    out: Path | None,
) -> None:
    """Show one forecast with what was known then, its features, and what happened."""
    from backtest_pipeline.cli import escape_control_characters
    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.engine.execution.executor import Executor
    from backtest_pipeline.explain.from_study import explain_study
    from backtest_pipeline.reporting.output_files import get_default_output_directory
    from backtest_pipeline.reporting.progress import show_progress_bars

    study = load_study(study_file)
    with show_progress_bars() as progress, Executor(None, None, progress) as executor:
        explanation = explain_study(
            study,
            out or get_default_output_directory(study),
            executor,
            model,
            series,
            origin,
            audit,
        )
    click.echo(escape_control_characters(explanation.to_text(show_all_periods)))
