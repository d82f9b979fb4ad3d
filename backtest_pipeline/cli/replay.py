"""backtest replay"""

from pathlib import Path

import click

from backtest_pipeline.cli.options import out_option, study_argument

_MAX_DISPLAYED_ROWS = 10


@click.command()
@study_argument
@click.option("--origin", required=True, metavar="TIME", help='Such as "2025-01-06 06:00".')
@out_option
def replay(study_file: Path, origin: str, out: Path | None) -> None:
    """Rebuild a past forecast from the data as it was then, and see that it matches."""
    from backtest_pipeline.cli import escape_control_characters
    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.config.timing.origin_argument import parse_origin_argument
    from backtest_pipeline.config.timing.origins import format_origin
    from backtest_pipeline.reporting.output_files import get_default_output_directory
    from backtest_pipeline.reporting.terminal import print_table
    from backtest_pipeline.serving import replay as replaying

    study = load_study(study_file)
    study = replaying.restore_stored_origins(
        study, out := out or get_default_output_directory(study)
    )
    parsed_origin = parse_origin_argument(study, origin, "--origin")
    result = replaying.replay_forecast(study, out, parsed_origin)
    differences, description = (
        result.differences,
        f"{result.row_count:,} rows of {format_origin(parsed_origin)} in {result.file}",
    )
    if len(differences):
        click.echo(
            f"Differs: {len(differences):,} figures, among the {description}. The largest:\n"
        )
        magnitudes = (differences["rebuilt"] - differences["stored"]).abs().fillna(float("inf"))
        print_table(differences.loc[magnitudes.nlargest(_MAX_DISPLAYED_ROWS).index])
    else:
        click.echo(f"Matches: all {description}.")
    if result.changes:
        click.echo(escape_control_characters(f"\nChanged since then: {'; '.join(result.changes)}."))
    if result.upgrade:
        click.echo(escape_control_characters(f"\n{result.upgrade}"))
    click.get_current_context().exit(1 if len(differences) else 0)
