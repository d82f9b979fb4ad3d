"""Convert the engine's reports and audit results to the `CheckResult`s that users see."""

import pandas as pd

from backtest_pipeline.auditing.findings import AuditResult
from backtest_pipeline.engine.backtest import OriginForecasts
from backtest_pipeline.engine.feature_reports import FeatureReport
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.evaluation.suspicious_scores import find_suspicious_scores
from backtest_pipeline.verdicts import FAULTS


def build_known_before_origin_check(report: FeatureReport | OriginForecasts) -> CheckResult:
    message, source = "\n".join(report.violations.values()), ", ".join(report.violations) or None
    return CheckResult(
        "known_before_origin", not report.violations, message, report.origin, source=source
    )


def build_forecast_checks(origin_forecasts: OriginForecasts) -> list[CheckResult]:
    """Return the `complete` check and any audit checks of each model at one origin."""
    checks = []
    for name, forecast in origin_forecasts.models.items():
        # A missed forecast is only a warning, but it triggers the fallback model when publishing.
        is_missed = forecast.missed and forecast.prediction.is_blank
        reason = "It had issued no forecast for this origin." if is_missed else forecast.error or ""
        checks.append(
            CheckResult(
                "complete", not reason, reason, origin_forecasts.origin, name, warning=is_missed
            )
        )
        if audit_result := origin_forecasts.audits[name]:
            checks += build_audit_checks(audit_result, origin_forecasts.origin, name)
    return checks


def build_audit_checks(
    audit_result: AuditResult, origin: pd.Timestamp, model: str
) -> list[CheckResult]:
    """Return the `no_leakage` and `positive_control` checks of `model` at `origin`."""
    message, source = (
        "\n".join(map(str, audit_result.findings)),
        ", ".join(audit_result.leaking_sources) or None,
    )
    is_faulty, is_responsive = (
        audit_result.verdict in FAULTS,
        audit_result.verdict != "inconclusive",
    )
    used_sources_message = f"Moved by {', '.join(audit_result.used_sources) or 'no source'}."
    return [
        CheckResult(
            "no_leakage", not is_faulty, message if is_faulty else "", origin, model, source
        ),
        CheckResult(
            "positive_control",
            is_responsive,
            used_sources_message if is_responsive else message,
            origin,
            model,
        ),
    ]


def build_unused_source_checks(sources: list[str], audit_result: AuditResult) -> list[CheckResult]:
    """Return a warning for each of `sources` that no model uses or leaks."""
    message = "Unused: no model seems to use it. Give it to a model, or take it out of the study."
    unused = [
        name
        for name in sources
        if name not in (*audit_result.used_sources, *audit_result.leaking_sources)
    ]
    return [
        CheckResult("positive_control", False, message, source=source, warning=True)
        for source in unused
    ]


def build_suspicious_score_checks(
    forecasts: pd.DataFrame, covariates: pd.DataFrame, baseline: str
) -> list[CheckResult]:
    """Return the `not_too_good` checks, or an empty list if there are too few actuals."""
    if (findings := find_suspicious_scores(forecasts, covariates, baseline)) is None:
        return []
    failed = [
        CheckResult("not_too_good", False, message, None, model, source, warning=True)
        for model, source, message in findings
    ]
    return failed or [CheckResult("not_too_good", True, warning=True)]
