"""The likely cause of a leak and its fix. A cause that an experiment can test is tested first."""

from dataclasses import replace

import pandas as pd

from backtest_pipeline.auditing.experiment import Experiment
from backtest_pipeline.auditing.isolation.isolated_call import CallResult
from backtest_pipeline.auditing.probe_search import ProbeRun
from backtest_pipeline.auditing.probes.definitions import Probe, ProbedSource
from backtest_pipeline.auditing.probes.frames import to_column_time_zone

POSITIONAL_SPLIT_ADVICE = (
    "The code splits the data by position (the last N rows, a share of the rows) or counts back "
    "from its newest date, so the split moves when rows are added or removed.\n"
    "Split at a fixed date, such as the origin, and audit it again."
)
_MISSING_FILTER_ADVICE = (
    "The audit added these rows, and the code uses them whenever they are published. So it cuts "
    "by the period, or not at all.\n"
    "Keep only the rows that were published before the origin. If this source is never revised, "
    "state its delay or name it in `unrevised`."
)


def detect_positional_split(
    experiment: Experiment, name: str, probe_run: ProbeRun
) -> ProbeRun | None:
    """Return a run that shows that future rows only decide which known rows are used, or None."""
    source, probe = experiment.sources[name], probe_run.plan[name]
    if len(probe_run.plan) > 1:
        return None

    def run_probe(candidate: Probe) -> CallResult:
        return experiment.run([{name: candidate}])[0]

    for kind in () if probe.kind == "delete" else ("high", "low"):
        values = run_probe(Probe(kind, probe.in_range, new_keys=False, new_versions=False))
        if values.error or experiment.find_changes(values):
            return None
    # Remove or add rows, without changing any value.
    for shift in dict.fromkeys([Probe("delete"), replace(probe, columns=())]):
        if experiment.find_changes(
            shifted := probe_run.outcome if shift == probe else run_probe(shift)
        ):
            break
    else:
        return None
    # The split is at the latest known rows, or up to about one test period before them.
    future_period_count = len(source.timeline.list_periods(source.timeline.future))
    for periods in sorted(
        {1, future_period_count // 2, future_period_count, 2 * future_period_count} - {0}
    ):
        if experiment.find_changes(run_probe(Probe("none", latest_period_count=periods))):
            combined = run_probe(replace(shift, latest_period_count=periods))
            if combined.error or experiment.find_changes(combined, shifted):
                return None
            # Earlier rows must have replaced them. If none matters, later versions have.
            older = run_probe(replace(shift, latest_period_count=len(source.frame)))
            return (
                ProbeRun({name: shift}, shifted)
                if experiment.find_changes(older, shifted)
                else None
            )
    return None


def describe_likely_cause(
    experiment: Experiment,
    name: str,
    probe_run: ProbeRun,
    kinds: list[str],
    present: list[str],
    columns: tuple[str, ...],
) -> str:
    """Return advice, given the `present` row kinds and the `kinds` that changed the output."""
    if kinds == ["at_origin"]:
        later = "Later rows moved nothing. " if len(present) > 1 else ""
        return _explain_missing_filter(experiment, name, probe_run) or (
            f"{later}Look for <= where < is meant."
        )
    if not columns:
        series_keys = experiment.sources[name].timeline.structure.series_keys
        candidates = (
            "a count, a list of series or a newest date"
            if series_keys
            else "a count or a newest date"
        )
        advice = f"Look for {candidates} taken before the cut."
        if experiment.find_changes(experiment.run([{name: Probe("shuffled")}])[0]):
            advice += "\nThe output also depends on row order: sort and sample after the cut."
        return advice
    if "new_series" in kinds:
        return (
            "Look for a statistic, scaler or encoder fitted on all rows before the cut, "
            "or a shift or window that runs from one series into the next."
        )
    if "future_periods" in kinds:
        return (
            "Look for a join, window, fill, scaler or statistic made before the cut, a split that "
            "lies after the origin, or a cut on the period and not on when it became known."
        )
    return "Look for the newest version being taken before the cut, or a cut on the period."


def _explain_missing_filter(experiment: Experiment, name: str, probe_run: ProbeRun) -> str | None:
    """Return advice if rows published at the origin are still used when delayed, which rules out
    `<=`.
    """
    source, probe = experiment.sources[name], replace(probe_run.plan[name], rows="at_origin")

    def has_effect(candidate: Probe) -> bool | None:
        (outcome,) = experiment.run([{**probe_run.plan, name: candidate}])
        return None if outcome.error else bool(experiment.find_changes(outcome))

    period = _get_period_published_at_origin(source)
    if period is not None and has_effect(Probe("none", delayed=True)) is not False:
        return None
    if probe.kind != "delete" and not has_effect(replace(probe, delayed=True)):
        return None
    if period is None or not (source.unrevised or has_effect(Probe("delete", rows="at_origin"))):
        return None if source.unrevised else _MISSING_FILTER_ADVICE
    if period == to_column_time_zone(pd.Series([period]), experiment.origin):
        return None  # A cut on the period is then one on availability too.
    period_label, has_stated_delay = (
        f"{period:%Y-%m-%d %H:%M}".removesuffix(" 00:00"),
        source.unrevised,
    )
    return (
        f"{'By the stated delay, the' if has_stated_delay else 'The'} value for {period_label} "
        "becomes known exactly at the origin, and only what is known before the origin counts.\n"
        f"If it does come in time, {'state a shorter delay or ' if has_stated_delay else ''}set "
        "the origin a little later. If not, leave that period out."
    )


def _get_period_published_at_origin(source: ProbedSource) -> pd.Timestamp | None:
    """Return the latest period among the real rows that become known exactly at the origin."""
    timeline, column = source.timeline, source.timeline.structure.period_column
    if column is None:
        return None
    periods = source.frame[column][timeline.available_at == timeline.cutoff].drop_duplicates()
    latest = pd.to_datetime(periods.astype(object), errors="coerce", format="mixed").max()
    return None if pd.isna(latest) else latest
