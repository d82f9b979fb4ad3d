"""backtest plan"""

from pathlib import Path

import click

from backtest_pipeline.cli import escape_control_characters
from backtest_pipeline.cli.options import study_argument


@click.command()
@study_argument
@click.option("--all", "show_all_folds", is_flag=True, help="Show every fold, however many.")
def plan(study_file: Path, show_all_folds: bool) -> None:
    """Check a study, and show what each origin will know. It fits and writes nothing."""
    from backtest_pipeline.config.loading import load_study

    study = load_study(study_file)

    from backtest_pipeline.reporting.plan import iter_plan_lines
    from backtest_pipeline.run import Run

    backtest = Run(study, None).load_sources()
    for line in iter_plan_lines(backtest, show_all_folds):
        click.echo(escape_control_characters(line.replace("\n", "\\n")))
