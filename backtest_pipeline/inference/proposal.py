"""Propose a first study for a user's file, inferring every setting that the user does not state."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from zoneinfo import available_timezones

import pandas as pd
from pydantic import ValidationError

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import get_default_cadence
from backtest_pipeline.engine.last_origins import resolve_last_origins
from backtest_pipeline.engine.plan import Plan
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.history.archive import Archive
from backtest_pipeline.inference.infer_columns import SettingsDict, TableProfile, read_source_files
from backtest_pipeline.inference.infer_frequency import (
    has_local_clock_times,
    infer_frequency,
    is_dated_by_end,
)
from backtest_pipeline.inference.proposed_baseline import choose_baseline
from backtest_pipeline.inference.proposed_origins import count_required_origins, propose_schedule
from backtest_pipeline.inference.proposed_source import (
    PromptFunction,
    find_planned_columns,
    list_unused_columns,
    profile_frame,
    propose_source,
    read_known_ahead_notices,
)
from backtest_pipeline.ingest.load import load_sources
from backtest_pipeline.ingest.parsing.event_times import read_event_times
from backtest_pipeline.ingest.parsing.period_length import is_all_midnights
from backtest_pipeline.ingest.parsing.times import read_times
from backtest_pipeline.ingest.table.source_table import SourceTable
from backtest_pipeline.ingest.tables import read_source_cells
from backtest_pipeline.ingest.validation.undeclared_events import OmittedZerosError
from backtest_pipeline.launch.approval import get_locked_holdout_start

DEFAULT_SOURCE_NAME = "data"
_PLACEHOLDER_ORIGINS = {"every": "day", "from": "1800-01-01", "to": None}  # until the data is read
_DEFAULT_MODELS = {"auto": {"method": "auto"}}
_DEFAULT_QUANTILES = [0.1, 0.5, 0.9]
_PASSTHROUGH_KEYS = ("horizon", "lead", "holidays", "training", "holdout")
# The study's keys on which the rest of a proposal depends.
PROPOSAL_INPUT_KEYS = ("name", "timezone", "frequency", *_PASSTHROUGH_KEYS)

Frames = Mapping[str, pd.DataFrame]


@dataclass(frozen=True)
class Proposal:
    settings: SettingsDict  # as a study file has them, with an absolute path
    archive: Archive
    plan: Plan
    notes: list[str]  # what the user should know, or may want to state


def propose_for_file(
    path: str, stated: SettingsDict, prompt_user: PromptFunction | None = None
) -> Proposal:
    """Return a study for `path`, with its data loaded. `stated` has keys of the study and its
    source.

    `stated["absent"]` may be a single value, which applies to the target.
    """
    file = Path(path)
    stated = stated | {"path": str(file.expanduser().absolute())}
    stated["name"] = to_study_name(stated.get("name") or file.name.partition(".")[0])
    return _build_proposal(
        TableProfile(file.name, read_source_files(path, stated), stated),
        DEFAULT_SOURCE_NAME,
        {},
        prompt_user,
    )


def propose_for_frame(frame: pd.DataFrame, name: str, stated: SettingsDict) -> Proposal:
    """Return a study for `frame`, which becomes the source `name`."""
    return _build_proposal(profile_frame(frame, name, stated), name, {name: frame}, None)


def to_study_name(text: str) -> str:
    return re.sub(r"\W+", "_", text)[:40].strip("_") or "study"


def _build_proposal(
    profile: TableProfile, name: str, frames: Frames, prompt_user: PromptFunction | None
) -> Proposal:
    stated = profile.stated
    source, target = propose_source(profile, prompt_user)
    if "absent" in stated:
        absent = stated["absent"]
        source["absent"] = absent if isinstance(absent, dict) else {target: absent}
    settings: SettingsDict = {
        "name": stated.get("name") or to_study_name(target),
        "timezone": stated.get("timezone") or _infer_timezone(profile, source, prompt_user),
        "frequency": stated.get("frequency", "1 day"),
        "target": f"{name}.{target}",
        "sources": {name: source},
        "origins": {
            key: stated.get(key, placeholder) for key, placeholder in _PLACEHOLDER_ORIGINS.items()
        },
        "horizon": 1,
        "quantiles": _DEFAULT_QUANTILES,
        "models": _DEFAULT_MODELS,
    }
    _infer_time_settings(settings, stated, frames, was_prompted=prompt_user is not None)
    settings |= {key: stated[key] for key in _PASSTHROUGH_KEYS if key in stated}
    tables = _load_with_inferred_absent(settings, frames, prompt_user)
    draft = _validate_settings(settings)
    declared, planned_columns = draft.sources[name], []
    # If only sales have rows, a row that is known ahead would reveal a sale.
    if not (declared.is_event_log or declared.is_sparse or declared.wide):
        planned_columns = find_planned_columns(list_unused_columns(profile, declared, target))
    if prompt_user and planned_columns and not declared.known_ahead:
        if known_ahead := read_known_ahead_notices(planned_columns, prompt_user):
            source["known_ahead"] = known_ahead
            tables = load_sources(draft := _validate_settings(settings), frames)
        planned_columns = []

    now = pd.Timestamp.now(tz="UTC")
    stated = {"every": get_default_cadence(draft.frequency)} | stated
    settings |= propose_schedule(Archive(draft, tables), stated, now)
    draft = _validate_settings(settings)
    archive = Archive(resolve_last_origins(draft, tables, get_locked_holdout_start(draft)), tables)
    plan = Plan(archive, now)
    settings["models"] = choose_baseline(archive, plan.origins[0]) | _DEFAULT_MODELS
    study = _validate_settings(settings).model_copy(update={"origins": archive.study.origins})
    archive = Archive(study, tables, archive.versions)
    return Proposal(settings, archive, plan, _build_notes(profile, study, planned_columns, plan))


def _load_with_inferred_absent(
    settings: SettingsDict, frames: Frames, prompt_user: PromptFunction | None
) -> dict[str, SourceTable]:
    """Return the loaded sources, after adding `absent` to `settings` if zeros seem to be
    omitted.
    """
    draft = _validate_settings(settings)
    source, target = settings["sources"][draft.target_source], draft.target_column
    try:
        return load_sources(draft, frames)
    except OmittedZerosError:
        question = f'"{target}" is never 0, and many periods have no row. Are those zeros?'
        is_zero = prompt_user is None or prompt_user(question, "yes", _parse_yes_or_no)
    source["absent"] = source.get("absent", {}) | {target: 0 if is_zero else None}
    return load_sources(_validate_settings(settings), frames)


def _parse_yes_or_no(answer: str) -> bool:
    if answer.lower() not in ("yes", "y", "no", "n"):
        raise ValueError("Answer yes or no.")
    return answer.lower().startswith("y")


def _build_notes(
    profile: TableProfile, study: Study, planned_columns: list[str], plan: Plan
) -> list[str]:
    notes = []
    if unused := list_unused_columns(
        profile, study.sources[study.target_source], study.target_column
    ):
        notes.append(f"Not used: {', '.join(unused)}.")
    if planned_columns:
        lead_times = ", ".join(f"{name}: 21 days" for name in planned_columns)
        notes.append(
            f"Known ahead? If so, add `known_ahead: {{{lead_times}}}` to the source, with the real "
            "notice, and the models will use it."
        )
    spacing = study.origins.mean_interval_seconds if study.origins.every else math.inf
    required_origin_count = count_required_origins(study.frequency, study.horizon, spacing)
    if len(plan.origins) < required_origin_count:
        notes.append(
            f"Telling a real gain from chance needs {required_origin_count} origins, and there are "
            f"{len(plan.origins)}. Bring more history, or shorten the horizon."
        )
    return notes


def _validate_settings(settings: SettingsDict) -> Study:
    try:
        return Study.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").rstrip(".")
        keys = [k for k in first["loc"] if isinstance(k, str) and k not in settings["sources"]]
        has_key = keys and keys[-1] != "sources"
        raise InputError(f"`{keys[-1]}`: {cause}." if has_key else f"{cause}.") from None


def _infer_timezone(
    profile: TableProfile, source: SettingsDict, prompt_user: PromptFunction | None
) -> str:
    for column in filter(None, map(source.get, ("time", "available_at"))):
        column_zone = str(getattr(profile.table.cells[column].dtype, "tz", None))
        if column_zone in available_timezones() - {"UTC"}:
            return column_zone
    if prompt_user is None:
        return "UTC"
    return prompt_user("In which time zone (such as Europe/Zurich)?", "UTC", _parse_timezone)


def _parse_timezone(answer: str) -> str:
    if answer not in (zones := available_timezones()):
        raise ValueError(f'"{answer}" is not a time zone.{suggest_closest(answer, zones)}')
    return answer


def _infer_time_settings(
    settings: SettingsDict, stated: SettingsDict, frames: Frames, was_prompted: bool
) -> None:
    name = (draft := _validate_settings(settings)).target_source
    source, declared, zone = settings["sources"][name], draft.sources[name], draft.timezone
    time, available_at, has_events = (
        str(declared.time),
        declared.available_at,
        declared.is_event_log,
    )
    table = read_source_cells(draft, name, frames.get(name))
    time_columns = list(filter(None, [time, available_at]))
    parsed = (read_event_times if has_events else read_times)(
        table, time_columns, zone, declared.date_order
    )
    is_default_zone = zone == "UTC" and "timezone" not in stated and not was_prompted
    if (
        is_default_zone
        and (parsed[time].has_offset.any() or not has_events)
        and has_local_clock_times(parsed[time])
    ):
        raise InputError(
            f'The times in "{time}" follow a local clock. Name its zone, such as '
            "`timezone: Europe/Zurich`."
        )
    step = draft.frequency
    if "frequency" not in stated and (not has_events or is_all_midnights(parsed[time].wall)):
        step = infer_frequency(parsed[time], zone)
    settings |= {"timezone": zone, "frequency": str(step)}
    column_name = declared.time_of_day or time
    if (
        "dated" not in source
        and not has_events
        and is_dated_by_end(parsed[time], parsed.get(available_at or ""), step, column_name)
    ):
        source["dated"] = "end"
