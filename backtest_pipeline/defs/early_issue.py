"""Issue a live forecast before Dagster starts, so that neither it nor its alert needs Dagster."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pandas as pd

from backtest_pipeline.alerts.direct import send_direct_alert
from backtest_pipeline.alerts.outbox import CheckOutcome
from backtest_pipeline.config.timing.origins import format_origin_key
from backtest_pipeline.errors import InputError, format_cause
from backtest_pipeline.run import Run
from backtest_pipeline.serving.publishing import ISSUE_CHECKS
from backtest_pipeline.storage.store import compute_fingerprint


class AlertDeliveryError(InputError):
    """Dagster's instance or the outbox is unusable, so failures cannot be alerted through a run."""


@contextmanager
def issue_before_dagster(run: Run) -> Iterator[None]:
    """Issue a live forecast, then run the block. On `AlertDeliveryError`, alert directly."""
    with run.limit_run_time():
        if run.study.origins.is_live:
            with suppress(Exception):  # The asset `issued` raises it again.
                run.issue_forecasts()
        try:
            yield
        except AlertDeliveryError as error:
            if run.study.origins.is_live:
                _send_failure_alert(run, str(error))
            raise


def _send_failure_alert(run: Run, cause: str) -> None:
    assert run.store
    study = run.study
    key = format_origin_key(
        study.origins.list_until(pd.Timestamp.now(tz="UTC"), study.timezone)[-1]
    )
    findings = {"the run": cause}
    try:
        failed = [
            check
            for check in run.get_issue_checks()
            if not check.passed and check.name in ISSUE_CHECKS
        ]
        findings |= {f"{check.name} on issued": check.message for check in failed}
    except Exception as error:
        findings["issuing"] = format_cause(error)
    outcomes = [
        CheckOutcome(f"{name}, without Dagster", name, key, finding, compute_fingerprint(key))
        for name, finding in findings.items()
    ]
    send_direct_alert(study.name, run.store.out, outcomes)
