"""backtest forecast"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from backtest_pipeline.cli.options import out_option, study_argument
from backtest_pipeline.errors import InputError

if TYPE_CHECKING:
    from backtest_pipeline.config.study import Study


@click.command()
@study_argument
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A .csv, .xlsx or .parquet file.",
)
@click.option("--model", metavar="NAME", help="By default, the best of the last run.")
@click.option("--at", metavar="TIME", help="The origin. By default now, or the end of old data.")
@out_option
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="By default, every core.")
def forecast(
    study_file: Path,
    output: Path,
    model: str | None,
    at: str | None,
    out: Path | None,
    workers: int | None,
) -> None:
    """Write one audited forecast, with its totals. It needs no launch decision."""
    from backtest_pipeline.cli import escape_control_characters
    from backtest_pipeline.config.loading import load_study
    from backtest_pipeline.config.results_directory import open_owned_store
    from backtest_pipeline.config.timing.origin_argument import parse_origin_argument
    from backtest_pipeline.engine.cache import Cache
    from backtest_pipeline.engine.execution.executor import Executor
    from backtest_pipeline.engine.last_origins import resolve_last_origins
    from backtest_pipeline.ingest.source_loader import SourceLoader
    from backtest_pipeline.launch.approval import get_locked_holdout_start
    from backtest_pipeline.launch.stored_results import read_best_model
    from backtest_pipeline.reporting.forecast_file import list_output_paths, write_forecast
    from backtest_pipeline.reporting.output_files import get_default_output_directory
    from backtest_pipeline.reporting.progress import show_progress_bars
    from backtest_pipeline.serving.next_forecast import (
        AuditFailed,
        compute_next_forecast,
        validate_model_name,
    )

    study = load_study(study_file)
    output_directory = out or get_default_output_directory(study)
    files = list_output_paths(output, study.has_totals)
    validate_model_name(study, model := model or read_best_model(output_directory, study))
    source_loader = SourceLoader(
        study,
        open_owned_store(study, output_directory)
        if (output_directory / "store").exists()
        else None,
    )
    source_loader.load_all()
    study = resolve_last_origins(
        study, source_loader.get_current_tables(), get_locked_holdout_start(study)
    )
    origin = None if at is None else parse_origin_argument(study, at, "--at")
    _validate_output_paths(study, output_directory, files)
    try:
        with show_progress_bars() as progress, Executor(workers, None, progress) as executor:
            cache = Cache(source_loader.store, study.directory)
            result = compute_next_forecast(
                study, source_loader.get_current_tables(), model, origin, cache, executor
            )
    except AuditFailed as error:
        click.echo(escape_control_characters(str(error)), err=True)
        click.get_current_context().exit(1)
    notes = {"Failed": " ".join(result.failures), "Warning": " ".join(result.warnings)}
    metadata = result.metadata | {label: text for label, text in notes.items() if text}
    write_forecast(output, result.rows, result.totals, metadata)
    lines = [f"{label}: {text}" for label, text in metadata.items()]
    click.echo(
        escape_control_characters("\n".join([*lines, f"\nWrote {' and '.join(map(str, files))}."]))
    )
    click.get_current_context().exit(1 if result.failures else 0)


def _validate_output_paths(study: Study, results_directory: Path, files: list[Path]) -> None:
    """Raise `InputError` if any of `files` is source data, or was stored or issued by a run."""
    from backtest_pipeline.ingest.readers.file_discovery import find_files

    protected_paths = [
        results_directory / name
        for name in ("store", "issued", "forecasts.parquet", "totals.parquet")
    ]
    for source in (source for source in study.sources.values() if source.path):
        path = study.directory / Path(str(source.path)).expanduser()
        protected_paths += [path, *find_files(study.directory, str(source.path)).values()]
    for file in files:
        if any(
            file.resolve().is_relative_to(protected_path.resolve())
            for protected_path in protected_paths
        ):
            raise InputError(f"{file} belongs to the study's data or results. Name another file.")
