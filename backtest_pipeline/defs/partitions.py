"""A study's origins as Dagster partitions."""

import dagster as dg
import pandas as pd

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import Cadence, format_origin_key
from backtest_pipeline.storage.store import to_slug

_DST_SAFE_HOURS = range(4, 22)  # never skipped or repeated by daylight saving


def get_origins_by_key(study: Study) -> dict[str, pd.Timestamp]:
    """Return the origins that are due, by partition key."""
    due = study.origins.list_until(pd.Timestamp.now(tz="UTC"), study.timezone)
    return {format_origin_key(origin): origin for origin in due}


def build_partitions(study: Study) -> dg.PartitionsDefinition:
    origins, zone = study.origins, study.timezone
    if origins.last:  # These origins depend on the data, which only a run reads.
        return _build_dynamic_partitions(study)
    if not (origins.is_live and origins.every and origins.from_):
        # Static, since a list of origins or a cadence of four weeks is no cron schedule.
        return dg.StaticPartitionsDefinition(list(get_origins_by_key(study)))
    cadence, start = Cadence.from_text(origins.every), to_zone(origins.from_, zone)
    first = cadence.get_first_wall_clock(start)
    daily_or_weekly = not cadence.cron and str(cadence.step) in ("1 day", "1 week")
    if not (daily_or_weekly and first.hour in _DST_SAFE_HOURS and not first.second):
        return _build_dynamic_partitions(study)
    weekday = "*" if str(cadence.step) == "1 day" else first.isoweekday() % 7
    # Time windows need no registration. With `end_offset`, Monday's exists on Monday, not a week
    # later.
    return dg.TimeWindowPartitionsDefinition(
        start=f"{start:%Y-%m-%dT%H%M}",
        fmt="%Y-%m-%dT%H%M",
        cron_schedule=f"{first.minute} {first.hour} * * {weekday}",
        timezone=zone,
        end_offset=1,
    )


def _build_dynamic_partitions(study: Study) -> dg.PartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=f"{to_slug(study.name)}_origins")


def register_partitions(
    instance: dg.DagsterInstance, study: Study, partitions: dg.PartitionsDefinition
) -> None:
    """Set dynamic `partitions` to the study's origins, in order, which ranges depend on."""
    if not (isinstance(partitions, dg.DynamicPartitionsDefinition) and partitions.name):
        return
    keys, registered = (
        list(get_origins_by_key(study)),
        instance.get_dynamic_partitions(partitions.name),
    )
    for key in registered if list(registered) != keys[: len(registered)] else ():
        instance.delete_dynamic_partition(partitions.name, key)
    if list(registered) != keys:
        instance.add_dynamic_partitions(partitions.name, keys)


def build_range_tags(first: str, last: str) -> dict[str, str]:
    """Return the tags of one run over the partitions from `first` to `last`."""
    if first == last:
        return {"dagster/partition": first}
    return {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}
