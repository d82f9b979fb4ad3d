"""Parse the alert receivers from the environment, and send a message to one through Apprise."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from backtest_pipeline.storage.store import compute_fingerprint

RECEIVERS_VARIABLE = "BACKTEST_ALERT_URLS"

_READ_TIMEOUT = 25  # seconds. With Apprise's default of 4, a slow reply counts as a failure.
_BASE_DELIVERY_TIMEOUT = 60  # seconds for a whole delivery, in addition to `cto` and `rto`
_MIN_TEXT_LENGTH, _LENGTH_MARGIN = 80, 10  # characters
_LINK_PATTERN = re.compile(r"(?m)(\n*^https?://\S+$\n*)")


@dataclass(frozen=True)
class Receiver:
    """A URL, or one of its addresses if it has several, so that each succeeds or fails alone."""

    name: str  # its index in the list, since the URL is a secret
    url: str
    address: str = ""
    service: Any = None  # None if Apprise cannot read the URL

    def compute_digest(self, salt: str) -> str:
        return compute_fingerprint(salt, self.url, *filter(None, [self.address]))

    def send(self, title: str, body: str) -> bool:
        import apprise

        if self.service is None:
            return False
        body = _shorten_to_fit(self.service, title, body)
        sender = apprise.Apprise()
        sender.add(self.service)
        return bool(sender.notify(body, title, apprise.NotifyType.FAILURE, "text"))


def load_receivers() -> list[Receiver]:
    """Return the receivers in BACKTEST_ALERT_URLS. Commas separate URLs or their addresses."""
    entries = re.split(r"[,;]*\s[\s,;]*|[,;]+(?=\w+://)", os.environ.get(RECEIVERS_VARIABLE, ""))
    urls = dict.fromkeys(filter(None, (url.strip(",;") for url in entries)))
    with disable_logging():
        return [
            receiver
            for number, url in enumerate(urls, 1)
            for receiver in _parse_receiver_url(f"receiver {number}", url)
        ]


def describe_invalid_receivers(all_receivers: list[Receiver]) -> list[str]:
    return [
        f"{RECEIVERS_VARIABLE}: {receiver.name} is not a URL that Apprise can send to. Check its "
        "spelling."
        for receiver in all_receivers
        if receiver.service is None
    ]


@contextmanager
def disable_logging() -> Iterator[None]:
    """Disable logging, since Apprise and its dependencies log the secret URLs that fail."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(level)


def _parse_receiver_url(name: str, url: str) -> Iterator[Receiver]:
    import apprise
    from apprise.plugins.email import NotifyEmail

    service: Any = apprise.Apprise.instantiate(url)
    if service is None:
        yield Receiver(name, url)
        return
    if "rto=" not in url:
        service.socket_read_timeout = _READ_TIMEOUT
    if isinstance(service, NotifyEmail) and "cto=" not in url:
        # smtplib has one timeout for connecting and reading, and Apprise passes it `cto`.
        service.socket_connect_timeout = service.socket_read_timeout
    # By default Apprise abandons a delivery after 60 seconds, whatever `rto` is.
    service.asset = apprise.AppriseAsset(
        service_timeout=_BASE_DELIVERY_TIMEOUT + sum(service.request_timeout)
    )
    if "overflow=" not in url:
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    targets = getattr(service, "targets", None)
    if not (isinstance(targets, list) and len(service) == len(targets) > 1):
        yield Receiver(name, url, "", service)
        return
    for number, target in enumerate(targets, 1):
        single_target_service = copy(service)
        single_target_service.targets = [target]
        address = str(target[-1] if isinstance(target, tuple) else target)
        # Show only email addresses: any other kind may be a secret.
        label = address if "@" in address else f"address {number}"
        yield Receiver(f"{name} ({label})", url, str(target), single_target_service)


def _shorten_to_fit(service: Any, title: str, body: str) -> str:
    """Return `body` within the length limit of `service`, truncating text before links."""
    from apprise.conversion import convert_between

    if service.overflow_mode != "truncate":  # The URL sets another overflow mode.
        return body
    formats = service.notify_format
    formats = formats if isinstance(formats, tuple) else [formats]
    counts_title = service.overflow_amalgamate_title or service.title_maxlen <= 0

    def is_within_limit(text: str) -> bool:
        message = f"{title}\n{text}" if counts_title else text
        max_length = max(
            len(convert_between("text", body_format, message).encode()) for body_format in formats
        )
        return max_length + _LENGTH_MARGIN <= service.body_maxlen

    # If no version fits, as in an SMS, Apprise truncates the body.
    return next(filter(is_within_limit, _iter_shortened_bodies(body)), body)


def _iter_shortened_bodies(body: str) -> Iterator[str]:
    parts = _LINK_PATTERN.split(body)  # text, link, text, ...
    pairs = list(pairwise([*parts, ""]))[::2]
    limit = len(body)
    while limit >= _MIN_TEXT_LENGTH:
        truncated = [
            (text if len(text) <= limit else f"{text[:limit]}…") + link for text, link in pairs
        ]
        yield "".join(truncated)
        limit = limit * 9 // 10
    for count in range(len(pairs) - 1, 0, -1):
        yield "".join(text[:_MIN_TEXT_LENGTH] + link for text, link in pairs[:count])
