"""backtest holdout"""

from pathlib import Path

import click

from backtest_pipeline.cli.options import out_option, study_argument


@click.command()
@study_argument
@click.option("--model", required=True, metavar="NAME", help="The model that should launch.")
@out_option
def holdout(study_file: Path, model: str, out: Path | None) -> None:
    """Test one model on the holdout and decide on its launch. A holdout can be used only once."""
    from rich.console import Console

    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.engine.execution.executor import Executor
    from backtest_pipeline.launch.approval import get_holdout_record
    from backtest_pipeline.reporting.output_files import get_default_output_directory, list_pages
    from backtest_pipeline.reporting.progress import show_progress_bars
    from backtest_pipeline.reporting.terminal import print_decision
    from backtest_pipeline.run import Run

    study = load_study(study_file)
    output_directory = out or get_default_output_directory(study)
    with show_progress_bars() as progress, Executor(progress=progress) as executor:
        decision, is_new = Run(study, output_directory, executor).spend_holdout(model)
    if not is_new:
        click.echo("This model has had its test on the holdout. This is the stored decision.\n")
    print_decision(study, decision, Console())
    click.echo(f"\nDecision: {output_directory / 'decision.json'}")
    for page in list_pages(output_directory):
        click.echo(f"Report:   {page}")
    if is_new:
        from backtest_pipeline.defs.launch import report_decision

        click.echo(f"Commit:   {get_holdout_record(study).directory}, and the ledger beside it")
        report_decision(study, output_directory)
    click.get_current_context().exit(0 if decision.decision == "launch" else 1)
