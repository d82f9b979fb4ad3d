"""Render the backtest page and the holdout page, each as one HTML file that opens offline."""

import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.horizon import get_horizon_duration
from backtest_pipeline.evaluation.result import Result
from backtest_pipeline.formatting import format_count, format_date_range
from backtest_pipeline.launch.approval import compute_decision_id
from backtest_pipeline.reporting.blocks import Section
from backtest_pipeline.reporting.report_data import ReportData
from backtest_pipeline.reporting.sections import (
    calibration,
    cold_start,
    diagnostics,
    ensembles,
    errors,
    glossary,
    launch,
    missed,
    models,
    picker,
    release,
    run_details,
    slices,
    totals,
)
from backtest_pipeline.reporting.text import answers
from backtest_pipeline.reporting.text.failure_summary import build_weakness_answer
from backtest_pipeline.reporting.text.launch_status import (
    QUESTION,
    LaunchStatus,
    build_missing_decision_status,
    get_holdout_launch_status,
    get_report_launch_status,
    get_study_launch_status,
)

SECTION_BUILDERS: tuple[Callable[[ReportData], Section | None], ...] = (
    run_details.build_problems_section,
    models.build_models_section,
    release.build_release_section,
    launch.build_gates_section,
    models.build_hindsight_section,
    totals.build_totals_section,
    totals.build_safety_stock_section,
    cold_start.build_cold_start_section,
    missed.build_missed_section,
    slices.build_weak_slices_section,
    slices.build_worst_series_section,
    errors.build_horizon_section,
    errors.build_over_time_section,
    run_details.build_warnings_section,
)
COLLAPSED_SECTION_BUILDERS: tuple[Callable[[ReportData], Section | None], ...] = (
    models.build_statistics_section,
    slices.build_all_slices_section,
    calibration.build_calibration_section,
    launch.build_tuning_section,
    ensembles.build_ensembles_section,
    errors.build_heat_map_section,
    run_details.build_timeline_section,
    diagnostics.build_diagnostics_section,
    run_details.build_audit_section,
    glossary.build_glossary_section,
)
# The parts that track the holdout record. User text is escaped, so it cannot match these.
_CARD = re.compile(rf'(?s)<article class="[^"]*">\s*<h2>{re.escape(QUESTION)}</h2>.*?</article>')
_DECISION = re.compile(r'(?s)<section id="launch-decision".*?</section>')
_SHOWN_DECISION = '<section id="launch-decision">'
_DECISION_ID = re.compile(r'<meta name="decision" content="(\w+)">')


def render_report(result: Result) -> str:
    report = ReportData(result)
    return _render_page(report, "Backtest", get_report_launch_status(report), decision=None)


def render_holdout(result: Result) -> str:
    decision = compute_decision_id(result.decision)
    status = get_holdout_launch_status(result.study, decision)
    return _render_page(ReportData(result), "Holdout test", status, decision)


def update_launch_status(page: str, study: Study, *, is_holdout: bool, include_link: bool) -> str:
    """Return the previously rendered `page` with the current launch status.

    The status needs no run, so a rollback does not wait for data or models.
    """
    id_match = _DECISION_ID.search(page)
    status = (
        get_holdout_launch_status(study, id_match and id_match[1])
        if is_holdout
        else get_study_launch_status(study)
    )
    if status is None and _SHOWN_DECISION not in page:
        return page
    status = status or build_missing_decision_status(study)
    macros: Any = _get_template_environment().get_template("parts.html").module
    link = ("report.html", "the backtest") if is_holdout else ("holdout.html", "the holdout test")
    card = macros.card(status.answer, "launch", link if include_link else None).strip()
    section = macros.decision(launch.build_decision_section(status)).strip()
    page = _CARD.sub(lambda _: str(card), page, count=1)
    return _DECISION.sub(lambda _: str(section), page, count=1)


def _render_page(
    report: ReportData, kind: str, status: LaunchStatus | None, decision: str | None
) -> str:
    trust, winner = answers.build_trust_answer(report), answers.build_winner_answer(report)
    leading_answers = [trust, winner] if trust.tone == "bad" else [winner, trust]
    template = _get_template_environment().get_template("report.html")
    return template.render(
        name=report.study.name,
        kind=kind,
        decision_id=decision,
        zone=report.study.timezone,
        verdict=report.verdict,
        scope=_describe_scope(report),
        launch=status and status.answer,
        decision=status and launch.build_decision_section(status),
        picker=picker.build_picker(report),
        answers=[*leading_answers, build_weakness_answer(report)],
        sections=[
            section for build_section in SECTION_BUILDERS if (section := build_section(report))
        ],
        collapsed_sections=[
            section
            for build_section in COLLAPSED_SECTION_BUILDERS
            if (section := build_section(report))
        ],
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )


@cache
def _get_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def _describe_scope(report: ReportData) -> str:
    study, origins = report.study, report.result.folds["origin"].drop_duplicates()
    if origins.empty:
        return f"No forecast of {study.target_column} was made."
    series_count = report.result.forecasts["series"].nunique()
    series_phrase = f" in {format_count(series_count, 'series')}" if series_count > 1 else ""
    origin_phrase = "the origins" if len(origins) > 1 else "the origin"
    horizon = get_horizon_duration(study.horizon) or study.frequency * study.horizon
    return (
        f"At {format_count(len(origins), 'past date')} ({origin_phrase}: "
        f"{format_date_range(origins)}), each model forecast {horizon} of "
        f"{study.target_column}{series_phrase}, from what was known by then."
    )
