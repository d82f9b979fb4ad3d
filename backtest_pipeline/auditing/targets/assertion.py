"""The audit as a test assertion."""

from collections.abc import Sequence
from typing import Protocol

from backtest_pipeline.auditing.findings import Finding


class AuditOutcome(Protocol):
    @property
    def verdict(self) -> str: ...

    @property
    def findings(self) -> Sequence[Finding]: ...


def assert_clean(result: AuditOutcome) -> None:
    """Fail, with the findings as the message, unless the verdict is `clean`."""
    __tracebackhide__ = True  # pytest then points at the user's line
    if result.verdict != "clean":
        raise AssertionError("\n".join(map(str, result.findings)) or result.verdict)
