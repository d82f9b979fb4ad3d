"""Save a backtest of frames as a study directory, after verifying it in a temporary one."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from backtest_pipeline.api.fork_safety import run_in_fork_safe_process
from backtest_pipeline.api.keywords import FrameStudy
from backtest_pipeline.api.objects.saved_code import SavedCode
from backtest_pipeline.config.json_schema import add_schema
from backtest_pipeline.config.loading import load_study
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import get_default_cadence
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.errors import InputError
from backtest_pipeline.history.holdout_mask import mask_holdout
from backtest_pipeline.inference.proposal import to_study_name
from backtest_pipeline.inference.study_text import format_study, to_yaml
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.ingest.readers.table import to_text
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.storage.store import to_slug

STUDY_FILE = Path("study.yaml")


def save_study(
    frame_study: FrameStudy,
    executed_study: Study,
    tables: Mapping[str, SourceTable],
    directory: Path,
) -> Path:
    """Write the study, its data and its modules to `directory`, and return the study file."""
    code = SavedCode(frame_study.study, frame_study.objects)
    settings = _replace_references(frame_study.settings, code.references)
    if not frame_study.is_named:
        settings["name"] = to_study_name(directory.resolve().name)
    files = code.collect_files()
    for name, source in settings["sources"].items():
        if name in frame_study.frames:
            source["path"] = f"{to_slug(name)}.parquet"
            files[Path(source["path"])] = _to_parquet_bytes(frame_study.frames[name])
        elif "path" in source:
            source["path"] = str(Path(source["path"]).expanduser().absolute())
    for model in settings["models"].values():
        if "allow_files" in model:
            allowed = np.atleast_1d(model["allow_files"])
            model["allow_files"] = [str(Path(path).absolute()) for path in allowed]
        if model.get("python"):
            model["python"] = str(Path(model["python"]).expanduser().absolute())
    files[STUDY_FILE] = format_study(settings, _format_heading(executed_study)).encode()
    files = _select_files_to_write(files, directory)
    with tempfile.TemporaryDirectory(prefix="backtest-") as temporary_directory:
        _write_files(code.collect_files() | files, Path(temporary_directory))
        _verify_saved_study(load_study(temporary_directory), executed_study, tables)
    try:
        _write_files(files, directory)
        add_schema(directory / STUDY_FILE)
    except OSError as error:
        raise InputError(f"{directory}: cannot write the study: {error.strerror}.") from None
    return directory / STUDY_FILE


def _format_heading(study: Study) -> str:
    origins = study.origins
    first = origins.from_ or min(origins.at)
    live = {
        "every": origins.every or get_default_cadence(study.frequency),
        "from": f"{first:%Y-%m-%d}",
    }
    if origins.is_live:
        return "Saved from Python."
    return (
        "Saved from Python. To forecast live, point `path` at data that is kept up to date, write\n"
        f"#   origins: {to_yaml(live)}\n# and start `backtest ui` on this file."
    )


def _replace_references(value: Any, references: Mapping[str, str]) -> Any:
    """Return a copy of `value` with each string that is a key of `references` replaced."""
    if isinstance(value, Mapping):
        return {key: _replace_references(item, references) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_references(item, references) for item in value]
    return references.get(value, value) if isinstance(value, str) else value


def _to_parquet_bytes(frame: pd.DataFrame) -> bytes:
    converted = frame.copy(deep=False)
    for name, column in frame.items():
        try:
            pa.array(column)
        except pa.ArrowException, TypeError:  # such as a column of mixed types
            converted[name] = column.astype(object).map(to_text, na_action="ignore")
    return converted.to_parquet(index=False)


def _select_files_to_write(files: dict[Path, bytes], directory: Path) -> dict[Path, bytes]:
    """Return `files` without modules that exist unchanged. Raise if any other file exists."""
    existing = [
        relative_path for relative_path in files if os.path.lexists(directory / relative_path)
    ]
    identical = [
        relative_path
        for relative_path in existing
        if relative_path.suffix != ".parquet"
        and relative_path != STUDY_FILE
        and (directory / relative_path).is_file()
        and (directory / relative_path).read_bytes() == files[relative_path]
    ]
    if conflicts := sorted(
        str(relative_path) for relative_path in existing if relative_path not in identical
    ):
        raise InputError(
            f"Nothing was saved: {directory} already holds {', '.join(conflicts)}. "
            "Choose another folder, or delete what it holds."
        )
    return {
        relative_path: content
        for relative_path, content in files.items()
        if relative_path not in identical
    }


def _write_files(files: dict[Path, bytes], directory: Path) -> None:
    """Write all `files` to `directory` or, after an error, none."""
    written = []
    try:
        for relative_path, content in files.items():
            (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            with (directory / relative_path).open("xb") as stream:
                written.append(directory / relative_path)
                stream.write(content)
    except OSError:
        for file in written:
            file.unlink()
        raise


def _verify_saved_study(
    saved: Study, executed_study: Study, tables: Mapping[str, SourceTable]
) -> None:
    """Raise `InputError` unless `saved` gives the same data and last forecasts as `executed_study`.

    A module on disk may differ from the one in memory, so its models are run again.
    """
    for name, table in load_sources(saved).items():
        if table.digest.compute_fingerprint() != tables[name].digest.compute_fingerprint():
            raise InputError(
                f'Nothing was saved: the source "{name}" would be read back with other values. '
                "Give each of its columns one type, and run the backtest again."
            )
    saved = saved.model_copy(
        update={"origins": executed_study.origins, "holdout": executed_study.holdout}
    )
    names = [name for name in saved.models if build_identity(saved, name).code]
    if not names:
        return
    masked = mask_holdout(executed_study, tables)

    def compute_last_forecasts(study: Study) -> dict[str, tuple[np.ndarray, str | None]]:
        with Executor() as executor:
            backtest = Backtest(study, masked, names, audit=False, executor=executor)
            keys = [(name, backtest.plan.origins[-1]) for name in names]
            predictions = backtest.predictions.get_upstream(keys).predictions
        return {
            name: (prediction.forecast, prediction.error)
            for (name, _), prediction in predictions.items()
        }

    try:
        expected, actual = run_in_fork_safe_process(
            saved, lambda _: [*map(compute_last_forecasts, (executed_study, saved))]
        )
    except InputError as error:
        raise InputError(f"Nothing was saved, since the study would not run. {error}") from None
    for name, (forecast, failure) in actual.items():
        if not np.allclose(forecast, expected[name][0], equal_nan=True):
            raise InputError(
                f'Nothing was saved: from its module, "{name}" '
                f"{f'fails. {failure}' if failure else 'gives other forecasts than here.'}\n"
                "The file was changed after its import, or the code needs something that this "
                "process has set. Import it afresh, and run the backtest again."
            )
