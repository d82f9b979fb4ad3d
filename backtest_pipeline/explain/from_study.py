"""Explain a forecast from a study file, reusing the cache of its last run."""

from contextlib import suppress
from pathlib import Path

from backtest_pipeline.config.results_directory import open_owned_store
from backtest_pipeline.config.study import Study
from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.engine.cache import Cache
from backtest_pipeline.engine.execution.executor import Executor
from backtest_pipeline.engine.last_origins import resolve_last_origins
from backtest_pipeline.errors import InputError
from backtest_pipeline.evaluation.scoring import compute_result
from backtest_pipeline.explain.choices import resolve_origin, resolve_series
from backtest_pipeline.explain.explain import build_explanation, get_first_candidate
from backtest_pipeline.explain.explanation import Explanation
from backtest_pipeline.history.holdout_mask import mask_holdout
from backtest_pipeline.ingest.source_loader import SourceLoader
from backtest_pipeline.launch.approval import get_locked_holdout_start
from backtest_pipeline.launch.stored_results import read_best_model
from backtest_pipeline.serving.next_forecast import validate_model_name


def explain_study(
    study: Study,
    output_directory: Path,
    executor: Executor,
    model: str | None,
    series: str | None,
    origin: str | None,
    audit: bool,
) -> Explanation:
    """Explain one forecast. Results in `output_directory` are neither required nor modified."""
    with suppress(InputError):
        model = model or read_best_model(output_directory, study)
    validate_model_name(study, model := model or get_first_candidate(study))
    sources = SourceLoader(
        study,
        open_owned_store(study, output_directory)
        if (output_directory / "store").exists()
        else None,
    )
    sources.load_all()
    study = resolve_last_origins(
        study, sources.get_current_tables(), holdout_start := get_locked_holdout_start(study)
    )
    study = (study if holdout_start else study.remove_holdout()).model_copy(update={"keep": False})
    settings = study.models[model]
    members = [*settings.list_members(), *settings.build_candidates(model, study.training)]
    backtest = Backtest(
        study,
        mask_holdout(study, sources.get_current_tables()),
        [study.baseline_model, model, *members],
        audit=audit,
        cache=Cache(sources.store, study.directory),
        executor=executor,
    )
    folds = backtest.folds
    series = None if series is None else resolve_series(folds.archive.series, series)
    resolved_origin = None if origin is None else resolve_origin(folds, origin)
    result = compute_result(
        backtest, folds.plan.origins if resolved_origin is None else [resolved_origin]
    )
    return build_explanation(folds, result, model, series, resolved_origin)
