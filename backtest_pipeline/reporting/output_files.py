"""Write the files of a results directory."""

from pathlib import Path

import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.launch.approval import (
    get_active_decision,
    get_holdout_record,
)
from backtest_pipeline.launch.decision import serialize_decision
from backtest_pipeline.launch.gates import apply_gates
from backtest_pipeline.storage.store import (
    Store,
    to_slug,
    write_atomically,
    write_json,
    write_parquet,
)

_REPORT_FILE, _HOLDOUT_FILE = "report.html", "holdout.html"


def get_default_output_directory(study: Study) -> Path:
    is_safe_name = study.name.replace("-", "_").isidentifier()
    return Path("results") / (study.name if is_safe_name else to_slug(study.name))


def write_outputs(store: Store, result: Result) -> None:
    from backtest_pipeline.reporting.page import render_report

    # Render everything before replacing any file, so a failure keeps the last run's files.
    summary, page = result.summary(), render_report(result)
    summary["gates"] = {
        model: [gate.model_dump() for gate in gates] for model, gates in apply_gates(result).items()
    }
    tables = {
        store.out / "forecasts.parquet": result.forecasts,
        store.out / "totals.parquet": result.totals,
        store.out / "folds.parquet": result.folds,
        store.out / "hindsight.parquet": result.hindsight,
        store.out / "cold_start.parquet": result.cold_start,
        store.root / "covariates.parquet": result.covariates,
    }
    _write_tables(tables)
    _write_page(store.out / _REPORT_FILE, page)
    write_json(store.out / "summary.json", summary)
    _update_launch_outputs(store.out, result.study)


def write_decision(output_directory: Path, study: Study) -> None:
    """Update decision.json and the HTML pages to match the holdout record and `study`."""
    with Store(output_directory).acquire_lock("results"):
        _update_launch_outputs(output_directory, study)


def _update_launch_outputs(output_directory: Path, study: Study) -> None:
    from backtest_pipeline.reporting.page import update_launch_status

    if get_holdout_record(study).read() or (output_directory / "decision.json").exists():
        write_json(
            output_directory / "decision.json", serialize_decision(get_active_decision(study))
        )
    pages = list_pages(output_directory)
    for file in pages:
        page = file.read_text(encoding="utf-8", errors="replace")
        updated_page = update_launch_status(
            page, study, is_holdout=file.name == _HOLDOUT_FILE, include_link=len(pages) > 1
        )
        if updated_page != page:
            _write_page(file, updated_page)


def list_pages(output_directory: Path) -> list[Path]:
    return [
        file
        for name in (_REPORT_FILE, _HOLDOUT_FILE)
        if (file := output_directory / name).is_file()
    ]


def has_hindsight(output_directory: Path) -> bool:
    return (output_directory / "hindsight.parquet").exists()


def write_holdout(store: Store, result: Result) -> None:
    from backtest_pipeline.reporting.page import render_holdout

    page = render_holdout(result)
    with store.acquire_lock("results"):
        tables = {"holdout.parquet": result.forecasts, "holdout_totals.parquet": result.totals}
        _write_tables({store.out / name: table for name, table in tables.items()})
        _write_page(store.out / _HOLDOUT_FILE, page)
        _update_launch_outputs(store.out, result.study)


def _write_tables(tables: dict[Path, pd.DataFrame | None]) -> None:
    for path, table in tables.items():
        if table is None:
            path.unlink(missing_ok=True)
        else:
            write_parquet(path, table)


def _write_page(path: Path, page: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
