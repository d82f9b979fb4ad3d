"""Queue one alert for all new failures, and retry it until each receiver accepts it."""

import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pandas as pd
from pydantic import BaseModel, ValidationError

from backtest_pipeline.alerts.receivers import (
    RECEIVERS_VARIABLE,
    Receiver,
    describe_invalid_receivers,
    disable_logging,
    load_receivers,
)
from backtest_pipeline.errors import InputError
from backtest_pipeline.storage.store import Store, read_json, write_atomically, write_json

_MAX_FINDINGS, _MAX_CHARACTERS = 8, 900
_INITIAL_BACKOFF, _MAX_BACKOFF = 15, 6 * 3600  # seconds
_RETRY_TIMEOUT, _MIN_ATTEMPTS = 3 * 86_400, 3  # long enough for a weekend's outage
_RETENTION_SECONDS = 8 * 86_400  # for receivers that only another process has, such as a weekly run
_RETRY_TIME_BUDGET = 20  # seconds, since Dagster ends a sensor's tick after a minute


@dataclass(frozen=True)
class CheckOutcome:
    """A check's result at an origin, or a run's."""

    subject: str  # the same whenever the same thing is checked
    name: str
    origin: str
    finding: str | None  # None if it passed
    signature: str = ""  # a failure alerts again when this changes
    link: str = ""  # to the check's own page


class DeliveryAttempts(BaseModel):
    """The failed attempts to send one alert to one receiver."""

    first: float
    last: float = 0
    count: int = 0

    @property
    def is_due(self) -> bool:
        backoff_seconds = min(_INITIAL_BACKOFF * (2 ** (self.count - 1) - 1), _MAX_BACKOFF)
        return abs(time.time() - self.last) >= backoff_seconds  # The clock may have been set back.

    @property
    def is_exhausted(self) -> bool:
        return self.count >= _MIN_ATTEMPTS and self.last - self.first >= _RETRY_TIMEOUT


class Alert(BaseModel):
    id: str
    at: str
    title: str
    body: str
    # By digest, since a receiver's URL is a secret.
    taken_by: list[str] = []
    tries: dict[str, DeliveryAttempts] = {}
    expires: float | None = None  # only while no process with receivers has seen it

    def is_pending_for(self, receiver: Receiver) -> bool:
        attempts = self.tries.get(digest := receiver.compute_digest(self.id))
        return digest not in self.taken_by and not (attempts and attempts.is_exhausted)

    @property
    def has_active_retries(self) -> bool:
        """Whether any receiver is still being retried, including those of another process."""
        return any(
            not (digest in self.taken_by or attempts.is_exhausted)
            and time.time() - attempts.last < _RETENTION_SECONDS
            for digest, attempts in self.tries.items()
        )


class Outbox(BaseModel):
    read_until: float = 0  # runs that had ended by then have been read
    read: dict[str, float] = {}  # those that ended about then, and when
    failing: dict[str, str] = {}  # signatures, by subject
    waiting: list[Alert] = []

    def record_outcomes(self, study: str, outcomes: Sequence[CheckOutcome], link: str) -> None:
        """Update the failing subjects, and queue one alert for all new failures in `outcomes`."""
        new_failures = []
        for outcome in outcomes:
            if outcome.finding is None:
                self.failing.pop(outcome.subject, None)
            elif self.failing.get(outcome.subject) != outcome.signature:
                self.failing[outcome.subject] = outcome.signature
                new_failures.append(outcome)
        if new_failures:
            self.waiting.append(_build_summary_alert(study, new_failures, link))


@contextmanager
def open_outbox(store: Store) -> Iterator[Outbox]:
    """Yield the locked outbox. Its cursor and queue are saved together, to survive a crash."""
    file = store.root / "outbox.json"
    with store.acquire_lock("alerts"):
        try:
            outbox = Outbox.model_validate(read_json(file) or {})
            saved_state = outbox.model_dump()
        except InputError, ValidationError:
            outbox, saved_state = Outbox(read_until=time.time()), {}
            message = (
                f"{file} was damaged, and was started afresh. See alerts.jsonl for earlier alerts."
            )
            outbox.waiting.append(
                _create_alert(f"{store.out.name}: alerts may have been lost", message)
            )
        yield outbox
        if outbox.model_dump() != saved_state:
            write_json(file, outbox.model_dump())


def deliver_alerts(store: Store, back_off: bool = False) -> list[str]:
    """Log and send the queued alerts, earliest first, and return the delivery problems.

    A caller that polls every few seconds must pass `back_off=True`.
    """
    all_receivers = load_receivers()
    with open_outbox(store) as outbox:
        _append_to_log(store, outbox.waiting)
        if not all_receivers:
            outbox.waiting = [
                alert
                for alert in outbox.waiting
                if alert.expires is None or alert.expires > time.time()
            ]
            return []
        with disable_logging(), ThreadPoolExecutor(len(all_receivers)) as pool:
            finished_by_receiver = list(
                pool.map(partial(_send_to_receiver, outbox.waiting, back_off), all_receivers)
            )
        problems = describe_invalid_receivers(all_receivers)
        for receiver in all_receivers:
            if count := sum(alert.is_pending_for(receiver) for alert in outbox.waiting):
                problems.append(
                    f"{RECEIVERS_VARIABLE}: alerts not yet delivered to {receiver.name}: {count}."
                )
        for receiver, finished in zip(all_receivers, finished_by_receiver, strict=True):
            outbox.record_outcomes(
                store.out.name, [_build_delivery_outcome(receiver, alert) for alert in finished], ""
            )
            if _get_receiver_subject(receiver) in outbox.failing:
                problems.append(
                    f"{RECEIVERS_VARIABLE}: gave up on {receiver.name}. See alerts.jsonl."
                )
        _append_to_log(store, outbox.waiting)
        outbox.waiting = [
            alert
            for alert in outbox.waiting
            if alert.has_active_retries or any(map(alert.is_pending_for, all_receivers))
        ]
    return problems


def _send_to_receiver(alerts: list[Alert], back_off: bool, receiver: Receiver) -> list[Alert]:
    """Send each of `alerts` independently, and return those accepted or abandoned."""
    finished, start_time = [], time.monotonic()
    for alert in alerts:
        attempts = alert.tries.get(digest := receiver.compute_digest(alert.id))
        is_over_budget = time.monotonic() - start_time > _RETRY_TIME_BUDGET
        should_skip = attempts is not None and (
            is_over_budget or (back_off and not attempts.is_due)
        )
        if should_skip or not alert.is_pending_for(receiver):
            continue
        alert.expires = None
        if receiver.send(alert.title, alert.body):
            alert.taken_by.append(digest)
        else:
            attempts = alert.tries.setdefault(digest, DeliveryAttempts(first=time.time()))
            attempts.last, attempts.count = time.time(), attempts.count + 1
        if not alert.is_pending_for(receiver):
            finished.append(alert)
    return finished


def _build_delivery_outcome(receiver: Receiver, alert: Alert) -> CheckOutcome:
    """Return the outcome of a delivery. An abandoned one alerts once, until `receiver` recovers."""
    finding = None
    if (digest := receiver.compute_digest(alert.id)) not in alert.taken_by:
        finding = (
            f'{RECEIVERS_VARIABLE}: gave up sending "{alert.title}" to {receiver.name}, after '
            f"{alert.tries[digest].count} tries. The alert is in alerts.jsonl. Fix or remove "
            "that receiver."
        )
    return CheckOutcome(
        _get_receiver_subject(receiver), "sending an alert", format_current_utc_minute(), finding
    )


def format_current_utc_minute() -> str:
    """Return the current UTC minute, to label an outcome that has no origin."""
    return f"{pd.Timestamp.now(tz='UTC'):%Y-%m-%d %H:%M} UTC"


def _get_receiver_subject(receiver: Receiver) -> str:
    return f"receiver {receiver.compute_digest('')}"


def _build_summary_alert(study: str, new_failures: list[CheckOutcome], link: str) -> Alert:
    by_name: dict[str, list[CheckOutcome]] = {}
    for outcome in new_failures:
        by_name.setdefault(outcome.name, []).append(outcome)
    parts = []
    for name, failed in list(by_name.items())[:_MAX_FINDINGS]:
        origins = sorted({outcome.origin for outcome in failed})
        span = f"{len(origins):,} origins, {origins[0]} to " if len(origins) > 1 else ""
        latest = max(failed, key=lambda outcome: outcome.origin)
        finding = f"{latest.finding:.{_MAX_CHARACTERS}}\n{latest.link}".rstrip()
        parts.append(f"{name} failed at {span}{origins[-1]}:\n{finding}")
    body = "\n\n".join([f"Study: {study}", *parts, link]).rstrip()
    return _create_alert(f"{study}: {', '.join(by_name)} failed", body)


def _create_alert(title: str, body: str) -> Alert:
    now = pd.Timestamp.now(tz="UTC")
    expires = None if os.environ.get(RECEIVERS_VARIABLE) else now.timestamp() + _RETENTION_SECONDS
    return Alert(id=uuid.uuid4().hex, at=now.isoformat(), title=title, body=body, expires=expires)


def _append_to_log(store: Store, alerts: Sequence[Alert]) -> None:
    file = store.out / "alerts.jsonl"
    logged_bytes = file.read_bytes() if alerts and file.exists() else b""
    unlogged_alerts = [alert for alert in alerts if alert.id.encode() not in logged_bytes]
    if unlogged_alerts:
        records = (
            alert.model_dump(include={"id", "at", "title", "body"}) for alert in unlogged_alerts
        )
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        with write_atomically(file) as temporary_path:
            temporary_path.write_bytes(logged_bytes + lines.encode())
