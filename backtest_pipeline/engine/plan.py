"""Which origins run, at which origin each model is fitted, and which forecasts calibrate it."""

from bisect import bisect_left
from functools import cached_property

import numpy as np
import pandas as pd

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.timing.horizon import compute_horizon_ends
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.config.timing.periods import to_tick
from backtest_pipeline.config.training import Training
from backtest_pipeline.errors import InputError
from backtest_pipeline.features.feature_cache import FeatureCache
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.ingest.table.versions import END_OF_TIME
from backtest_pipeline.models.fold import Fold

HOLDOUT_LOCKED_REASON = "the holdout is locked until `backtest holdout` tests a model on it."

_WARM_UP_ORIGINS = 8
_TRACKED_ORIGINS = 26


class HistoryRequirement:
    """Decides whether an origin has enough history to be run."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._study = archive, archive.study
        study = archive.study
        self.minimums = [
            t
            for t in (m.get_training(study) or study.training for m in study.models.values())
            if t.min
        ]

    def describe_shortfall(self, origin: pd.Timestamp) -> str | None:
        """Return why `origin` has too little history, or None if it has enough."""
        if not self.minimums and to_tick(origin) > self._first_label_time:
            return None
        labels = self._archive.get_snapshot(origin).labels
        if not len(labels):
            has_excluded_values = len(self._archive.get_snapshot(origin).reported) > 0
            return (
                "`exclude` and `zero_when` left no value."
                if has_excluded_values
                else "no value of the target was known."
            )
        history_start = self._archive.grid.get_start(labels.earliest_periods.min())
        unmet_minimums = [
            t.min for t in self.minimums if not self._has_history(t, history_start, origin)
        ]
        return (
            f"there was less history than `training.min` ({unmet_minimums[0]})."
            if unmet_minimums
            else None
        )

    @cached_property
    def _first_label_time(self) -> int:
        """The earliest availability time of a label that was never withdrawn."""
        labels = self._archive.labels.get_labels(END_OF_TIME)
        return int(
            labels.get_cells(labels.find_positions(labels.present_series, labels.earliest_periods))[
                1
            ].min(initial=END_OF_TIME)
        )

    def _has_history(
        self, training: Training, history_start: pd.Timestamp, origin: pd.Timestamp
    ) -> bool:
        assert training.min
        if training.from_:
            history_start = max(history_start, to_zone(training.from_, self._study.timezone))
        return training.min.add_to(history_start) <= (
            training.gap.subtract_from(origin) if training.gap else origin
        )


class Plan:
    def __init__(self, archive: Archive, now: pd.Timestamp) -> None:
        self._archive, self._study = archive, archive.study
        study, location = self._study, self._study.format_config_location("origins")
        assert not study.origins.last, "call `resolve_last_origins` first"
        scheduled = study.origins.list_until(now, study.timezone)
        if not scheduled:
            raise InputError(f"{location}: no origin falls on those days, or none has come yet.")
        self._history = HistoryRequirement(archive)
        is_recorded = archive.target.source.available == "when_recorded"
        if to_tick(scheduled[0]) <= archive.target.first_available_at and not (
            self._history.minimums or is_recorded
        ):
            first = pd.Timestamp(archive.target.first_available_at, unit="us", tz="UTC")
            raise InputError(
                f"{location}: the origin {format_origin(scheduled[0])} is before any data. The "
                f"first value of {study.target} became known at "
                f"{format_origin(first.tz_convert(study.timezone))}. Start the origins later, or "
                "set `training.min` to skip the early ones."
            )
        reasons = {origin: self._get_skip_reason(origin) for origin in scheduled}
        self.origins = [origin for origin, reason in reasons.items() if reason is None]
        self.skipped = {origin: reason for origin, reason in reasons.items() if reason}
        if reasons[scheduled[0]] == HOLDOUT_LOCKED_REASON:
            raise InputError(
                f"{study.format_config_location('holdout')}: the holdout covers every origin, "
                "which leaves none to choose a model on. Start the origins earlier, or the holdout "
                "later."
            )
        if not self.origins:
            raise InputError(
                f"{location}: every origin is skipped; at the last, {reasons[scheduled[-1]]}"
            )
        self._position = {origin: n for n, origin in enumerate(self.origins)}

    def _get_skip_reason(self, origin: pd.Timestamp) -> str | None:
        holdout = self._study.holdout
        if holdout and origin >= holdout.get_start(self._study.timezone):
            # Origins after its end are locked too, since their forecasts would reveal its actuals.
            return HOLDOUT_LOCKED_REASON
        return self._history.describe_shortfall(origin)

    def get_fit_origin(self, refit_every: int | None, origin: pd.Timestamp) -> pd.Timestamp:
        """Return the origin whose fit serves `origin`. All warm-up origins share one fit."""
        if refit_every is None:
            return origin
        if origin not in self._position:
            return self.warm_up_origins[0]
        position = self._position[origin]
        return self.origins[position - position % refit_every]

    @cached_property
    def warm_up_origins(self) -> list[pd.Timestamp]:
        """Origins before the first, forecast only so that the first has errors to calibrate on."""
        fold = Fold(self._archive.get_snapshot(self.origins[0]), FeatureCache())
        earlier = list(fold.get_training_batch(self._study.training).origins)
        # At most half, so that the model fitted before them still has as much to learn from.
        origins = earlier[(len(earlier) + 1) // 2 :]
        latest = self._select_latest(origins, self.origins[0], _WARM_UP_ORIGINS)
        return [origin for origin in latest if len(self._archive.get_snapshot(origin).labels)]

    def list_tracked_origins(self, origin: pd.Timestamp) -> list[pd.Timestamp]:
        """Return the origins before `origin` whose forecasts form a model's track record."""
        timeline = self.warm_up_origins + self.origins
        return self._select_latest(
            timeline[: bisect_left(timeline, origin)], origin, _TRACKED_ORIGINS
        )

    def _select_latest(
        self, earlier: list[pd.Timestamp], origin: pd.Timestamp, count: int
    ) -> list[pd.Timestamp]:
        """Return the last `count` origins whose whole horizon has passed, and all later ones."""
        periods = self._archive.grid.locate_instants(pd.DatetimeIndex([*earlier, origin]))
        passed_count = np.count_nonzero(
            compute_horizon_ends(self._study, self._archive.grid, periods[:-1]) <= periods[-1]
        )
        return earlier[max(0, int(passed_count) - count) :]
