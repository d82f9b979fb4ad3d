"""Release dates of pretrained weights, which may have been trained on any earlier data."""

from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from backtest_pipeline.config.models import Release
from backtest_pipeline.config.study import Study

RELEASE_PERIODS = ["before", "between", "after"]


def get_releases(study: Study) -> dict[str, Release]:
    """Return the release of each model that uses pretrained weights."""
    return {
        name: release
        for name, model in study.models.items()
        if (release := model.get_release(study))
    }


def label_release_periods(rows: pd.DataFrame, study: Study) -> pd.Categorical:
    """Label each row's origin as before all of the study's releases, between them, or after all."""
    model_releases = get_releases(study).values()
    pending_counts = sum(
        (release.is_after(rows["origin"]) for release in model_releases), np.zeros(len(rows), int)
    )
    return pd.Categorical.from_codes(
        np.select([pending_counts == 0, pending_counts < len(model_releases)], [2, 1], 0),
        RELEASE_PERIODS,
    )


def collect_assumptions(
    study: Study, models: Collection[str], origins: Iterable[pd.Timestamp]
) -> dict[str, str]:
    """Return, by source or model, the assumptions at `origins` that no audit can test."""
    assumptions, times = dict(study.assumptions), pd.Series(list(origins))
    for name, release in get_releases(study).items():
        if name in models and (early_count := release.is_after(times).sum()):
            detail = (
                f"{early_count:,} of {len(times):,} origins come before the release on "
                f"{release.published_at:%Y-%m-%d}"
                if release.published_at
                else "`released` does not say when the weights were published"
            )
            key = f"the model {name}" if name in study.sources else name
            assumptions[key] = f"pretrained on nothing from after an origin, although {detail}"
    return assumptions
