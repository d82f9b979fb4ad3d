"""Join cold-start forecasts with their actuals. They do not affect other models' metrics."""

from collections.abc import Sequence

import pandas as pd

from backtest_pipeline.engine.backtest import Backtest
from backtest_pipeline.evaluation.checks import build_audit_checks
from backtest_pipeline.evaluation.result import CheckResult
from backtest_pipeline.features.rows import Rows
from backtest_pipeline.models.cold_start import COLD_START


def score_cold_start(
    backtest: Backtest, origins: Sequence[pd.Timestamp]
) -> tuple[pd.DataFrame | None, list[CheckResult]]:
    """Return the cold-start forecasts with actuals, and the checks of one representative origin.

    The forecasts are None if the model failed or is disqualified. The representative origin is the
    first whose verdict equals the overall verdict.
    """
    verdict, parts = backtest.verdicts[COLD_START], []
    predictions = backtest.predictions.get_upstream(
        (COLD_START, origin) for origin in origins
    ).predictions
    for (_, origin), prediction in predictions.items():
        if prediction.other_rows is None:
            return None, [CheckResult("complete", False, str(prediction.error), origin, COLD_START)]
        parts.append(_join_actuals(backtest, origin, prediction.other_rows))
    forecasts = pd.concat(parts, ignore_index=True)
    audit_results = {
        origin: audit_result for origin in origins if (audit_result := verdict.by_origin[origin])
    }
    representative_origin = next(
        (
            audited_origin
            for audited_origin, audit_result in audit_results.items()
            if audit_result.verdict == verdict.name
        ),
        None,
    )
    checks = (
        build_audit_checks(audit_results[representative_origin], representative_origin, COLD_START)
        if representative_origin and len(forecasts)
        else []
    )
    return None if verdict.is_disqualified else forecasts, checks


def _join_actuals(
    backtest: Backtest, origin: pd.Timestamp, forecasts: pd.DataFrame
) -> pd.DataFrame:
    archive, actuals = backtest.archive, backtest.actuals
    # Drop the quantiles, since the baselines have none.
    forecasts = forecasts.drop(columns=forecasts.filter(regex=r"^q\d").columns)
    series = archive.series.get_indexer(forecasts["series"])
    rows = Rows(series, forecasts.pop("period").to_numpy(), forecasts["horizon"].to_numpy())
    forecasts.insert(2, "origin", origin)
    forecasts.insert(4, "event_time", archive.grid.to_event_times(rows.periods))
    return forecasts.assign(
        actual=actuals.get_values(rows), provisional=actuals.is_provisional(rows)
    )
