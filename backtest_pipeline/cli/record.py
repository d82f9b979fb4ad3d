"""backtest record"""

from pathlib import Path

import click

from backtest_pipeline.cli.options import out_option, study_argument


@click.command()
@study_argument
@out_option
def record(study_file: Path, out: Path | None) -> None:
    """Archive what has changed in sources that have no publication times.

    Run it shortly before each origin, unless `backtest ui` is running, which does so itself.
    """
    from backtest_pipeline.cli import escape_control_characters
    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.config.results_directory import open_owned_store
    from backtest_pipeline.ingest.source_loader import record_sources
    from backtest_pipeline.reporting.output_files import get_default_output_directory

    study = load_study(study_file)
    versions = record_sources(
        study, open_owned_store(study, out or get_default_output_directory(study))
    )
    for name, count in versions.items():
        click.echo(
            escape_control_characters(f"{name}: {count:,} rows in the archive, revisions included.")
        )
    if not versions:
        click.echo("Nothing to record: no source is `available: when_recorded`.")
