"""The findings and the result of an audit."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from textwrap import indent
from typing import Any

from backtest_pipeline.runtime.dependencies import EMPTY_ACCESS_LOG, AccessLog
from backtest_pipeline.verdicts import get_worst_verdict

UNMOVED_EVIDENCE = "No change to known rows moved the output either, so the audit proves nothing."
PASS_AS_SOURCE_ADVICE = "Pass that data as a source, with the time at which each row became known."


@dataclass(frozen=True)
class Finding:
    """One reason why a verdict is not `clean`. Every field can be stored as JSON."""

    verdict: str
    source: str | None  # None where no one source is at fault
    origin: str
    evidence: str
    advice: str
    columns: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()  # of "at_origin", "later_versions", "future_periods", "new_series"
    entries: tuple[str, ...] = ()  # the parts of the output that changed
    moved: int = 0
    total: int = 0
    largest: float | None = None
    error_with_leak: float | None = None  # mean absolute errors
    error_without_leak: float | None = None

    def __post_init__(self) -> None:
        # JSON turns tuples into lists.
        for name in ("columns", "rows", "entries"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def is_unmoved(self) -> bool:
        """Whether the finding is that no positive control changed the output."""
        return self.evidence == UNMOVED_EVIDENCE

    def __str__(self) -> str:
        heading = [self.verdict.upper(), self.source, f"at {self.origin}"]
        lines = list(filter(None, [self.evidence, self.advice]))
        if self.error_with_leak is not None and self.error_without_leak is not None:
            lines.append(
                f"Mean absolute error: {self.error_with_leak:,.5g} with the leak, "
                f"{self.error_without_leak:,.5g} on known rows only."
            )
        return "  ".join(filter(None, heading)) + "\n" + indent("\n".join(lines), "  ")


@dataclass(frozen=True)
class AuditResult:
    """The verdict and its reasons. `str()` gives the report."""

    findings: list[Finding] = field(default_factory=list)
    runs: int = 0
    used_sources: list[str] = field(default_factory=list)
    unused_sources: list[str] = field(default_factory=list)
    output: Any = field(default=None, repr=False, compare=False)  # of the unperturbed sources
    access_log: AccessLog = field(default=EMPTY_ACCESS_LOG, repr=False, compare=False)
    # Whether the code held tables like the sources, with rows from after the origin.
    holds_tables: bool = field(default=False, repr=False, compare=False)
    unwatched: list[str] = field(default_factory=list)  # see `AccessLog.unwatched`

    @classmethod
    def from_parts(cls, results: Iterable[AuditResult]) -> AuditResult:
        parts = list(results)
        return cls(
            list(dict.fromkeys(finding for part in parts for finding in part.findings)),
            sum(part.runs for part in parts),
            sorted({source for part in parts for source in part.used_sources}),
            unwatched=sorted({sentence for part in parts for sentence in part.unwatched}),
        )

    @property
    def verdict(self) -> str:
        return get_worst_verdict(finding.verdict for finding in self.findings)

    @property
    def leaking_sources(self) -> list[str]:
        return sorted({f.source for f in self.findings if f.verdict == "leak" and f.source})

    def to_json(self) -> dict[str, Any]:
        names = ("runs", "used_sources", "holds_tables", "unwatched")
        return {name: getattr(self, name) for name in names} | {
            "findings": [asdict(finding) for finding in self.findings]
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> AuditResult:
        return replace(cls(**stored), findings=[Finding(**fields) for fields in stored["findings"]])

    def __str__(self) -> str:
        lines = [str(finding) for finding in self.findings]
        lines = lines or ["CLEAN  No change to rows that were not yet known moved the output."]
        if self.used_sources:
            lines.append(f"It does depend on the known rows of: {', '.join(self.used_sources)}.")
        if self.unused_sources:
            lines.append(f"Unused: {', '.join(self.unused_sources)}.")
        lines += [f"Not watched: {sentence}" for sentence in self.unwatched]
        return "\n".join([*lines, f"{self.runs} runs."])


def find_bypass(access_log: AccessLog, origin: str) -> list[Finding]:
    """Return a `bypass` finding if `access_log` has data files, and otherwise an empty list."""
    if not (files := sorted(access_log.data_files)):
        return []
    more = f" and {len(files) - 3} more" if len(files) > 3 else ""
    evidence = f"It read data that is not among its sources: {', '.join(files[:3])}{more}."
    advice = (
        f"{PASS_AS_SOURCE_ADVICE}\n"
        "A file that holds no future, such as weights, goes in `allow_files`."
    )
    return [Finding("bypass", None, origin, evidence, advice)]
