"""backtest rollback"""

from pathlib import Path

import click

from backtest_pipeline.cli.options import out_option, study_argument


@click.command()
@study_argument
@out_option
def rollback(study_file: Path, out: Path | None) -> None:
    """Undo the launch decision, and go back to the one before. Its holdout stays used."""
    from rich.console import Console

    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.config.results_directory import open_owned_store
    from backtest_pipeline.defs.launch import report_decision
    from backtest_pipeline.launch import approval
    from backtest_pipeline.reporting.output_files import (
        get_default_output_directory,
        list_pages,
        write_decision,
    )
    from backtest_pipeline.reporting.terminal import print_decision

    study = load_study(study_file)
    store = open_owned_store(study, out or get_default_output_directory(study))
    restored = approval.rollback_decision(study)
    write_decision(store.out, study)
    if restored is None:
        click.echo("Rolled back. There is no earlier decision, so the baseline is in use.")
    else:
        click.echo("Rolled back to this earlier decision.\n")
        print_decision(study, restored, Console())
    click.echo(f"\nCommit: {approval.get_holdout_record(study).directory}")
    for page in (pages := list_pages(store.out)):
        click.echo(f"Report: {page}")
    if not pages:
        click.echo(
            f"{store.out} holds no report. To update one that is elsewhere, do not roll back "
            "again: run `backtest run` with its --out."
        )
    report_decision(study, store.out)
