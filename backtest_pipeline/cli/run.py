"""backtest run"""

import shlex
from pathlib import Path

import click

from backtest_pipeline.cli import escape_control_characters
from backtest_pipeline.cli.options import out_option, study_argument


@click.command()
@study_argument
@out_option
@click.option("--hindsight", is_flag=True, help="Also show what final, revised data would claim.")
@click.option("--audit/--no-audit", default=True, help="Test every origin for leaks (default).")
@click.option("--cache/--no-cache", default=True, help="Reuse unchanged work (default).")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="By default, every core.")
@click.option("--dask", metavar="ADDRESS", help="Run the origins on this Dask scheduler's workers.")
def run(
    study_file: Path,
    out: Path | None,
    hindsight: bool,
    audit: bool,
    cache: bool,
    workers: int | None,
    dask: str | None,
) -> None:
    """Backtest a study: forecast, audit, score and write the report."""
    from rich.console import Console

    from backtest_pipeline.alerts.direct import alert_on_startup_error
    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.reporting.progress import show_progress_bars

    with alert_on_startup_error(study_file, out):
        study = load_study(study_file)

    from backtest_pipeline.engine.execution.executor import Executor
    from backtest_pipeline.reporting.output_files import get_default_output_directory
    from backtest_pipeline.reporting.terminal import print_result
    from backtest_pipeline.run import Run

    output_directory = out or get_default_output_directory(study)
    with show_progress_bars() as progress, Executor(workers, dask, progress) as executor:
        with alert_on_startup_error(study_file, output_directory, study):
            study_run = Run(
                study, output_directory, executor, audit=audit, hindsight=hindsight, reuse=cache
            )
        # A live study loads in its Dagster run, so that a failure sends an alert.
        if not study.origins.is_live:
            study_run.load_sources()

        from backtest_pipeline.defs.materialize import materialize_study

        result = materialize_study(study_run)
    print_result(result, Console())
    if result.since_last_run:
        click.echo(f"\n{escape_control_characters(result.since_last_run)}")
    ui_command = ["backtest", "ui", str(study_file), *(["--out", str(out)] if out else [])]
    click.echo(f"\nReport:  {output_directory / 'report.html'}\nDagster: {shlex.join(ui_command)}")
    if study.origins.is_live:
        click.echo(f"Issued:  {output_directory / 'issued'}")
    click.get_current_context().exit(0 if result.ok else 1)
