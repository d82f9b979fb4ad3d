"""The audit's experiments on a study's models, at one origin.

Each probe indexes the perturbed raw frames afresh, and runs the real forecasting code with an empty
feature cache.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from backtest_pipeline.auditing.algorithm import run_audit
from backtest_pipeline.auditing.experiment import Experiment, ForecasterError
from backtest_pipeline.auditing.findings import AuditResult, Finding
from backtest_pipeline.auditing.isolation.isolated_call import RunFailed
from backtest_pipeline.auditing.probes.definitions import ProbedSource
from backtest_pipeline.auditing.probes.source_structure import SourceStructure
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.engine.actuals import Actuals
from backtest_pipeline.engine.audits.series_sample import iter_audit_samples
from backtest_pipeline.engine.folds import Folds
from backtest_pipeline.engine.forecast import forecast_origin, predict_origins
from backtest_pipeline.errors import describe_error
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.intervals.conformal import format_quantile_column

Upstreams = Mapping[str, Upstream]  # by model
Frames = Mapping[str, pd.DataFrame]


def audit_forecasts(
    folds: Folds, origin: pd.Timestamp, upstreams: Upstreams
) -> dict[str, AuditResult]:
    """Audit this package's computations for the models, with recorders for external code."""

    def observe_forecast(model: Forecaster, fold: Fold, upstream: Upstream) -> dict[str, Any]:
        forecast = forecast_origin(model, fold, upstream, folds.get_fit_origin(model.name, origin))
        totals = {"totals": forecast.totals.get_audited_values()} if forecast.totals else {}
        return _collect_observations(forecast.prediction, fold) | forecast.columns | totals

    return _audit_jointly(
        folds, origin, upstreams, observe_forecast, training_origin_limit=1, use_controls=True
    )


def audit_training_rows(folds: Folds, upstreams: Upstreams) -> dict[str, AuditResult]:
    """Audit the training rows from before the first origin, which the other audits do not reach."""
    first = folds.plan.origins[0]

    def observe_prediction(model: Forecaster, fold: Fold, upstream: Upstream) -> dict[str, Any]:
        return _collect_observations(_predict_or_raise(model, fold, upstream), fold)

    results = _audit_jointly(
        folds, first, upstreams, observe_prediction, training_origin_limit=None, use_controls=False
    )
    # An earlier row could read ahead as far as the first origin, which no probe there would detect.
    by_middle: dict[pd.Timestamp, dict[str, Upstream]] = {}
    for name, upstream in upstreams.items():
        spec = folds.forecasters[name].features
        assert spec
        earlier = folds.get_fold(first).get_training_batch(spec.training)
        real_origins = earlier.origins[
            ~np.any([earlier.flag_bulk_origins(s) for s in folds.study.sources], axis=0)
        ]
        for middle in real_origins[len(real_origins) // 2 :][:1]:
            by_middle.setdefault(middle, {})[name] = upstream
    for middle, middle_upstreams in by_middle.items():
        for name, result in _audit_jointly(
            folds, middle, middle_upstreams, observe_prediction, 1, use_controls=False
        ).items():
            results[name] = AuditResult.from_parts([results[name], result])
    return results


def audit_code(
    folds: Folds,
    name: str,
    origin: pd.Timestamp,
    upstream: Upstream,
    training_origin_limit: int | None,
) -> AuditResult:
    """Audit external code by its output, with each run in a new process."""
    model = folds.forecasters[name]

    def run_experiment(archive: Archive) -> AuditResult:
        build_fold, sample_upstream = (
            _make_fold_builder(folds, archive, origin, training_origin_limit, model.raw),
            upstream.select_series(archive.series),
        )

        def rerun_model(frames: Frames, _: pd.Timestamp) -> Any:
            prediction = _predict_or_raise(model, build_fold(frames), sample_upstream)
            return _collect_outputs(prediction)

        # With a stated delay, code that filters for itself may correctly filter by date.
        probed = _build_probed_sources(archive, origin, by_date=model.raw)
        timeout, policy = model.settings.get_timeout_seconds(), folds.get_access_policy(model)
        probe_experiment = Experiment(
            rerun_model,
            probed,
            origin,
            timeout,
            True,
            policy,
            model.load_code,
            model.study.set_directory,
        )
        actuals = Actuals(archive, folds.now).get_values(build_fold(archive.frames).rows)
        return run_audit(probe_experiment, model.identity.sources, {"actual": actuals})

    # Code that receives frames may rely on every series being present.
    needs_all_series = not model.features or model.features.config.function
    return _run_until_conclusive(
        run_experiment,
        [folds.archive] if needs_all_series else iter_audit_samples(folds.archive, origin),
        origin,
    )


def _audit_jointly(
    folds: Folds,
    origin: pd.Timestamp,
    upstreams: Upstreams,
    observe: Callable[[Forecaster, Fold, Upstream], Any],
    training_origin_limit: int | None,
    use_controls: bool,
) -> dict[str, AuditResult]:
    """Run one experiment for all models, and one for each model if that is not clean."""
    models, real_fold = (
        [folds.forecasters[name].build_audit_model() for name in upstreams],
        folds.get_fold(origin),
    )
    shared = folds.study.condition_sources
    readable = {
        m.name: m.list_probed_sources(real_fold) | shared if use_controls else set() for m in models
    }
    controls = set().union(*readable.values())

    def run_experiment(archive: Archive) -> AuditResult:
        build_fold = _make_fold_builder(folds, archive, origin, training_origin_limit)
        sample_upstreams = {
            name: upstream.select_series(archive.series) for name, upstream in upstreams.items()
        }

        def rerun_models(frames: Frames, _: pd.Timestamp) -> Any:
            fold = build_fold(frames)
            return {
                model.name: observe(model, fold, sample_upstreams[model.name]) for model in models
            }

        probe_experiment = Experiment(
            rerun_models, _build_probed_sources(archive, origin), origin, np.inf, isolate=False
        )
        result = run_audit(probe_experiment, controls, None)
        if not use_controls:
            return replace(result, findings=[f for f in result.findings if not f.is_unmoved])
        if archive is not folds.archive and result.used_sources:
            return replace(result, used_sources=sorted(controls))  # rows may be outside the sample
        return result

    result = _run_until_conclusive(
        run_experiment, iter_audit_samples(folds.archive, origin), origin
    )
    if result.verdict != "clean" and len(models) > 1:
        return {
            name: _audit_jointly(
                folds, origin, {name: upstream}, observe, training_origin_limit, use_controls
            )[name]
            for name, upstream in upstreams.items()
        }
    used = set(result.used_sources)
    return {name: replace(result, used_sources=sorted(readable[name] & used)) for name in upstreams}


def _make_fold_builder(
    folds: Folds,
    archive: Archive,
    origin: pd.Timestamp,
    training_origin_limit: int | None,
    raw: bool = False,
) -> Callable[[Frames], Fold]:
    share = len(archive.series) / len(folds.archive.series)
    return lambda frames: Fold(
        archive.with_frames(frames).get_snapshot(origin, raw),
        FeatureCache(),
        training_origin_limit,
        share,
    )


def _run_until_conclusive(
    experiment: Callable[[Archive], AuditResult], archives: Iterable[Archive], origin: pd.Timestamp
) -> AuditResult:
    """Return the first conclusive result over `archives`. An audit that fails is never clean."""
    for archive in archives:
        try:
            result = replace(experiment(archive), output=None)
        except Exception as error:
            cause = str(error) if isinstance(error, ForecasterError) else describe_error(error)
            advice = "Nothing is known of its leaks until the audit runs to its end."
            finding = Finding(
                "inconclusive", None, format_origin(origin), f"The audit failed. {cause}", advice
            )
            result = AuditResult([finding])
        if result.verdict != "inconclusive":
            break
    return result


def _predict_or_raise(model: Forecaster, fold: Fold, upstream: Upstream) -> Prediction:
    (prediction,), _ = predict_origins(model, fold, [(fold, upstream)])
    if prediction.error:
        raise RunFailed(prediction.error)
    return prediction


def _collect_observations(prediction: Prediction, fold: Fold) -> dict[str, Any]:
    if prediction.error:
        raise RunFailed(prediction.error)
    series = fold.snapshot.series[np.unique(prediction.rows.series)].to_numpy()
    return {"series": series} | _collect_outputs(prediction) | prediction.recorded


def _collect_outputs(prediction: Prediction) -> dict[str, Any]:
    quantiles = {
        format_quantile_column(level): values for level, values in prediction.quantiles.items()
    }
    others = {} if prediction.other_rows is None else {"other rows": prediction.other_rows}
    return {"forecast": prediction.forecast} | quantiles | others


_structures: WeakKeyDictionary[SourceTable, SourceStructure] = WeakKeyDictionary()


def _build_probed_sources(
    archive: Archive, origin: pd.Timestamp, by_date: bool = False
) -> dict[str, ProbedSource]:
    probed = {}
    for name, source in archive.study.sources.items():
        table = archive.tables[name]
        structure = _structures.setdefault(table, SourceStructure(table.frame, source.keys))
        unrevised = by_date and source.assumption is not None
        probed[name] = ProbedSource(name, structure, origin, unrevised=unrevised, seed=0)
    return probed
