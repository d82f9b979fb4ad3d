"""Alerts that `backtest run` sends itself, for failures outside any Dagster run."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd

from backtest_pipeline.alerts.outbox import (
    CheckOutcome,
    Outbox,
    deliver_alerts,
    format_current_utc_minute,
    open_outbox,
)
from backtest_pipeline.alerts.receivers import RECEIVERS_VARIABLE, disable_logging, load_receivers
from backtest_pipeline.config.results_directory import find_last_live_run
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, format_cause
from backtest_pipeline.storage.store import Store, compute_fingerprint


@contextmanager
def alert_on_startup_error(
    file: Path, output_directory: Path | None, study: Study | None = None
) -> Iterator[None]:
    """Send an alert if the block raises for a live study, since nobody reads stderr under cron."""
    try:
        yield
    except Exception as error:
        failure = build_startup_outcome(
            f"No forecast is issued until this is fixed.\n{format_cause(error)}"
        )
        if last_live_run := find_last_live_run(file, output_directory):
            send_direct_alert(*last_live_run, [failure])
        elif study and study.origins.is_live:
            send_direct_alert(study.name, None, [failure])
        raise


def build_startup_outcome(reason: str | None) -> CheckOutcome:
    """Return the outcome of starting a run, which failed unless `reason` is None.

    The signature changes daily, since a study that does not load has no origins to alert by.
    """
    signature = compute_fingerprint(pd.Timestamp.now(tz="UTC").date(), reason)
    return CheckOutcome(
        "start of a run", "starting the run", format_current_utc_minute(), reason, signature
    )


def send_direct_alert(
    study: str, output_directory: Path | None, outcomes: Sequence[CheckOutcome]
) -> None:
    """Send `outcomes` through the outbox, or only once if `output_directory` is unusable."""
    problems = None
    if output_directory:
        with suppress(InputError, OSError):
            with open_outbox(store := Store(output_directory)) as outbox:
                outbox.record_outcomes(study, outcomes, "")
            problems = deliver_alerts(store)
    for line in _send_once(study, outcomes) if problems is None else problems:
        print(line, file=sys.stderr)


def _send_once(study: str, outcomes: Sequence[CheckOutcome]) -> list[str]:
    (outbox := Outbox()).record_outcomes(study, outcomes, "")
    with disable_logging():
        return [
            f"{RECEIVERS_VARIABLE}: {receiver.name} did not take the alert, which cannot be kept."
            for receiver in load_receivers()
            for alert in outbox.waiting
            if not receiver.send(alert.title, alert.body)
        ]
