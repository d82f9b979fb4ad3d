"""Fingerprints of everything that must not change after a holdout is evaluated."""

from backtest_pipeline.config.code.discovery import find_user_files
from backtest_pipeline.config.study import Study
from backtest_pipeline.models.identity import (
    build_identity,
    compute_code_digest,
    dump_explicit_settings,
    dump_source_settings,
)
from backtest_pipeline.storage.store import compute_fingerprint

_EVALUATION_KEYS = {"gates", "groups", "cost", "quantiles", "truth", "season", "metrics", "rank_by"}
_EVALUATION_KEYS |= {"weight", "levels", "sum_over"}


def compute_holdout_fingerprints(study: Study, name: str) -> dict[str, str]:
    """Return fingerprints of the model `name`, the baseline, the gates and the holdout period."""
    assert study.holdout
    metrics = list(study.metrics.values())
    evaluation_settings = (
        dump_explicit_settings(study, include=_EVALUATION_KEYS),
        compute_code_digest(metrics, find_user_files(study, metrics)),
    )
    totals_sources = dump_source_settings(study, study.totals_sources)
    return build_identity(study, name).parts | {
        "baseline": build_identity(study, study.baseline_model).digest,
        "gates": compute_fingerprint(
            evaluation_settings,
            study.holiday_calendar,
            *([totals_sources] if totals_sources else []),
        ),
        "period": compute_fingerprint(dump_explicit_settings(study.holdout)),
    }
