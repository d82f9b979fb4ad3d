"""Validate a study's models and features before anything is fitted."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from backtest_pipeline.config.models import collect_forecast_columns
from backtest_pipeline.engine.execution.executor import Executor, Task
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.errors import InputError
from backtest_pipeline.runtime.workers.pool import WorkerFailure


def load_models(folds: Folds, names: Sequence[str], executor: Executor) -> None:
    """Load each model. External code is loaded in a worker, so this process never imports it."""
    first, models = folds.plan.origins[0], folds.forecasters
    for model in (models[name] for name in names):
        model.identity.parts  # noqa: B018  Cached here, or a watch would log its file reads.
        if model.identity.environment:
            model.identity.environment.describe()  # likewise, and workers inherit the result
        model.validate_first_fold(folds.get_fold(first))
        model.traits = {} if model.is_external else model.load_code()
    tasks = [Task(first, name) for name in names if models[name].is_external]
    for task, traits, _ in executor.map_isolated(
        "", _load_model, folds, tasks, rollback_writes=True
    ):
        if isinstance(traits, WorkerFailure):
            raise InputError(
                f"{folds.study.format_config_location('models', task.model)}: importing the code "
                f'of "{task.model}" '
                f"{traits.cause}. Move what its module runs into a function."
            )
        if isinstance(traits, str):
            raise InputError(traits)
        models[task.model].traits = traits


def _load_model(folds: Folds, task: Task) -> dict[str, Any] | str:
    try:
        return folds.forecasters[task.model].load_code()
    except InputError as error:
        return str(error)


def validate_feature_availability(folds: Folds, names: Sequence[str]) -> None:
    """Raise `InputError` for a feature column that is never known for a forecast period."""
    study = folds.study
    models = [folds.forecasters[name] for name in names]
    used = [m.settings.get_feature_override() or study.features for m in models if m.features]
    for key_path, features in study.get_feature_blocks().items():
        for reference in features.columns if features in used else ():
            hint = "Use `latest` for its newest known value."
            _validate_column_availability(folds, reference, (*key_path, "columns"), hint)


def validate_forecast_availability(folds: Folds) -> None:
    """As for features. A live study is exempt: its first forecasts may be yet to arrive."""
    study = folds.study
    for reference, key_path in (
        () if study.origins.is_live else collect_forecast_columns(study.models).items()
    ):
        hint = "Check when its source becomes known, and that `origins` come after that."
        _validate_column_availability(folds, reference, key_path, hint)


def _validate_column_availability(
    folds: Folds, reference: str, key_path: tuple[str, ...], late_hint: str
) -> None:
    latest_first_folds = map(folds.get_fold, reversed(folds.plan.origins))
    values = (
        f.snapshot.get_values(reference, f.rows.series, f.rows.periods)[0]
        for f in latest_first_folds
    )
    if all(pd.isna(cells).all() for cells in values):
        source = reference.partition(".")[0]
        cause = (
            f"no series of {source} has the name of one of the target's. Check `series`."
            if (folds.archive.map_series(source) < 0).all()
            else f"it is published too late. {late_hint}"
        )
        raise InputError(
            f'{folds.study.format_config_location(*key_path)}: "{reference}" is never known for a '
            f"period that is being forecast: {cause}"
        )
