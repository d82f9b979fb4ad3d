"""The source of a first study: its availability, its layout and its target."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from backtest_pipeline.config.source import Source
from backtest_pipeline.config.timing.durations import Duration
from backtest_pipeline.errors import InputError
from backtest_pipeline.inference.infer_columns import (
    SettingsDict,
    TableProfile,
    infer_target,
    matches_column_name,
)
from backtest_pipeline.inference.infer_events import (
    infer_event_series,
    is_event_log,
    rank_event_measures,
)
from backtest_pipeline.ingest.readers.files import convert_frame_to_table
from backtest_pipeline.ingest.readers.table import UNNAMED_PREFIX

# Takes a question, a default answer, and a parser that raises ValueError for an invalid one.
PromptFunction = Callable[[str, str | None, Callable[[str], Any]], Any]

ALL_COLUMNS = "all"
_COUNT = "count"
_AVAILABILITY_KEYS = {"available_at", "available_after", "available_before", "available"}
_EXCLUDED_KEYS = {"timezone", "frequency", "absent"}  # study-level, or dependent on the target
_PLANNED_PATTERN = (
    r"\w*promo\w*|discount\w*|markdown\w*|campaign|offer|deal|feat\w*|display|price|preis|aktion"
    r"|rabatt|open|opened|closed?|closure|ge(ö|oe)ffnet|geschlossen|\w*holiday\w*|feiertag|event"
)


def propose_source(
    profile: TableProfile, prompt_user: PromptFunction | None
) -> tuple[SettingsDict, str]:
    """Return the source's settings, and the column to forecast."""
    stated = profile.stated
    source = {
        setting: value
        for setting, value in stated.items()
        if setting in Source.model_fields.keys() - _EXCLUDED_KEYS
    }
    source |= _resolve_availability(profile, stated, prompt_user)
    if profile.periods:
        source |= _propose_wide_layout(profile, source.get("available_at"), prompt_user)
        return source, source["wide"]
    available_at = source.get("available_at")
    roles, values = profile.infer_roles(available_at)
    versioned = "wide" in stated or "available" in stated
    if stated.get("rows") == "events" or (
        not ("rows" in stated or versioned) and is_event_log(profile, roles, values, available_at)
    ):
        keys, event_target = _propose_event_layout(profile, roles, available_at, prompt_user)
        return source | keys, event_target
    source |= {key: columns for key, columns in roles.items() if columns}
    target = _choose_target(profile, values, source, stated, prompt_user)
    if target is None:
        source.setdefault("wide", "value")
        if "ignore" not in source and (total := profile.find_total_column(values)):
            source["ignore"] = [total]
    return source, target or source["wide"]


def profile_frame(frame: pd.DataFrame, name: str, stated: SettingsDict) -> TableProfile:
    location = f'the frame "{name}"'
    if frame.empty:
        raise InputError(f"{location} has no rows of data.")
    return TableProfile(location, convert_frame_to_table(frame, location), stated)


def propose_covariate_source(
    frame: pd.DataFrame, name: str, stated: SettingsDict, target_series: list[str]
) -> SettingsDict:
    """Return the settings of a frame other than the target's. Without dates it holds attributes."""
    profile = profile_frame(frame, name, stated)
    if not stated.keys() & _AVAILABILITY_KEYS:
        raise InputError(
            f"State when the values in {profile.name} become known. There is no default.\n"
            f'  sources={{"{name}": {{"available_after": "2 days"}}}}\n'
            'The other ways are "available_at": COLUMN, "available_before": "21 days" for a plan, '
            'and "available": "always".'
        )
    source, available_at = dict(stated), stated.get("available_at")
    if "wide" in stated and profile.periods:
        return source | _propose_wide_layout(profile, available_at, None)
    roles: SettingsDict = {"series": []}
    if "time" in stated or any(column != available_at for column in profile.dates):
        roles = profile.infer_roles(available_at)[0]
    shared = [column for column in target_series if column in profile.columns]
    if shared and "wide" not in stated:
        roles["series"] = shared
    if not any(roles.values()) and "series" not in stated:
        raise InputError(
            f"{profile.name} has no dates, and none of the columns that name the target's series. "
            "State its `time` or `series` in `sources`."
        )
    return {key: columns for key, columns in roles.items() if columns} | source


def _propose_wide_layout(
    profile: TableProfile, available_at: str | None, prompt_user: PromptFunction | None
) -> SettingsDict:
    """Return the settings of a table with a column for each period."""
    stated = profile.stated
    series = [
        profile.resolve_column(name) for name in stated.get("series", ())
    ] or profile.infer_row_keys(available_at)
    keys = {"series": series, "wide": stated.get("wide") or stated.get("target") or "value"}
    if profile.periods_are_numbered and "first_period" not in stated:
        description = f'the columns are numbered periods, such as "{profile.periods[0]}"'
        if prompt_user is None:
            raise InputError(
                f"In {profile.name} {description}. State the date of period 1, such as "
                "`first_period: 2025-01-06`, and `frequency` unless they are days."
            )
        keys["first_period"] = prompt_user(
            f"Here {description}. On which date is period 1?", None, str
        )
    return keys


def _propose_event_layout(
    profile: TableProfile,
    roles: SettingsDict,
    available_at: str | None,
    prompt_user: PromptFunction | None,
) -> tuple[SettingsDict, str]:
    stated, time, time_of_day = profile.stated, roles["time"], roles["time_of_day"]
    other_columns, numbers = profile.list_non_time_columns(time, time_of_day, available_at)
    other_columns = [name for name in other_columns if name != stated.get("target")]
    series = (
        roles["series"]
        if "series" in stated
        else infer_event_series(profile, time, other_columns, numbers)
    )
    measures = rank_event_measures([name for name in numbers if name not in series])
    if stated.get("aggregate") == _COUNT:
        target = stated.get("target", _COUNT)
    elif "target" in stated:
        target = profile.resolve_column(stated["target"])
    elif prompt_user and measures:
        target = prompt_user(
            f'Which column is added up ({", ".join(measures[:12])}, or "{_COUNT}" for the lines)?',
            measures[0],
            lambda answer: answer if answer == _COUNT else profile.resolve_column(answer),
        )
    else:
        target = measures[0] if measures else _COUNT
    is_row_count = target == _COUNT and target not in numbers
    keys = {"series": series, "time": time, "time_of_day": time_of_day, "rows": "events"}
    keys["aggregate"] = stated.get("aggregate", _COUNT if is_row_count else "sum")
    return {key: value for key, value in keys.items() if value}, target


def list_unused_columns(profile: TableProfile, source: Source, target: str) -> list[str]:
    used = {*source.keys, source.time_of_day, source.available_at, target, *source.known_ahead}
    used |= {*profile.periods, *map(profile.resolve_column, source.where)}
    if source.wide and not source.has_period_columns:
        used |= set(profile.list_non_time_columns(str(source.time), None, None)[1])
    return [
        name
        for name in profile.table.cells
        if name not in used and not name.startswith(UNNAMED_PREFIX)
    ]


def find_planned_columns(columns: list[str]) -> list[str]:
    """Return the `columns` whose names suggest values planned ahead, such as promotions or
    closures.
    """
    return [
        name for name in columns if matches_column_name(name.rstrip("0123456789"), _PLANNED_PATTERN)
    ]


def read_known_ahead_notices(
    planned_columns: list[str], prompt_user: PromptFunction
) -> SettingsDict:
    def parse_lead_time(answer: str) -> str | None:
        return None if answer.lower() in ("no", "n") else str(Duration.parse_length(answer))

    question = 'Is "{}" known ahead? If so, how long before its period ("21 days")?'
    lead_times = {
        name: prompt_user(question.format(name), "no", parse_lead_time) for name in planned_columns
    }
    return {name: lead_time for name, lead_time in lead_times.items() if lead_time}


def _resolve_availability(
    profile: TableProfile, stated: SettingsDict, prompt_user: PromptFunction | None
) -> SettingsDict:
    if "available_at" in stated:
        return {"available_at": profile.resolve_column(stated["available_at"])}
    if stated.keys() & _AVAILABILITY_KEYS:
        return {}
    available_at = profile.available_at_column
    if prompt_user is None:
        hint = f'\nIts column "{available_at}" looks like such a time.' if available_at else ""
        file_name_option = "  `available: from_file_name`  at the date in each file's name\n"
        raise InputError(
            f"State when the values in {profile.name} become known. There is no default.\n"
            "  `available_after: 2 days`  that long after each period ends\n"
            f"{file_name_option if 'path' in stated else ''}"
            f"  `available_at: COLUMN`  at the time in that column{hint}"
        )

    def parse_availability(answer: str) -> SettingsDict:
        if answer in profile.dates:
            return {"available_at": answer}
        return {
            "available_after": str(Duration.parse_length("0 hours" if answer == "0" else answer))
        }

    question = 'How long after its period ends is a value known ("2 days", "0 hours")'
    if len(profile.dates) > 1:
        question += f", or which column says when ({', '.join(profile.dates)})"
    return prompt_user(f"{question}?", available_at, parse_availability)


def _choose_target(
    profile: TableProfile,
    values: list[str],
    source: SettingsDict,
    stated: SettingsDict,
    prompt_user: PromptFunction | None,
) -> str | None:
    """Return the column to forecast, or None for a wide table."""
    if "target" in stated and "wide" not in stated:
        return profile.resolve_column(stated["target"])
    if not values:
        raise InputError(f"{profile.name} has no column of numbers. Name one with `target`.")
    if "wide" in stated:
        return None
    inferred = infer_target(values, has_several_series="series" in source)
    if prompt_user is None or len(values) == 1:
        return inferred
    choices = ", ".join(values[:12]) + (", ..." if len(values) > 12 else "")
    if "series" not in source:
        choices += f', or "{ALL_COLUMNS}" for each as a series'
    return prompt_user(
        f"Which column is forecast ({choices})?",
        inferred or ALL_COLUMNS,
        lambda answer: None if answer == ALL_COLUMNS else profile.resolve_column(answer),
    )
