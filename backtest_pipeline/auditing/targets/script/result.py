"""The result of a script audit, as text and as JSON."""

from dataclasses import asdict, dataclass, field
from textwrap import indent
from typing import Any

from backtest_pipeline.auditing.findings import AuditResult, Finding
from backtest_pipeline.auditing.targets.script.locations import SourceLocation


@dataclass(frozen=True)
class ScriptFinding(Finding):
    place: SourceLocation | None = None
    statement: str = ""

    def __str__(self) -> str:
        heading = [
            self.verdict.upper(),
            self.place or self.source,
            self.origin and f"at {self.origin}",
        ]
        body = [indent(self.statement, "  "), self.evidence, self.advice]
        lines = "\n".join(filter(None, body))
        return "  ".join(map(str, filter(None, heading))) + "\n" + indent(lines, "  ")


@dataclass(frozen=True)
class ScriptAudit(AuditResult):
    tried: str = ""
    assumed: list[str] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    unwatched: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        keys = ("runs", "tried", "assumed", "not_tried", "unwatched")
        notes = {key: getattr(self, key) for key in keys}
        return {"verdict": self.verdict, "findings": list(map(_to_json, self.findings)), **notes}

    def __str__(self) -> str:
        parts = [str(finding) for finding in self.findings] or [f"CLEAN  {self.tried}"]
        sections = {
            "Assumed": self.assumed,
            "Not tried": self.not_tried,
            "Not watched": self.unwatched,
        }
        for title, notes in sections.items():
            if notes:
                parts.append("\n- ".join([f"{title}:", *notes]))
        noun = "runs" if self.runs > 1 else "run"
        return "\n\n".join([*parts, f"{self.runs} {noun}."])


def _to_json(finding: Finding) -> dict[str, Any]:
    fields = asdict(finding)
    location = fields.get("place") or dict.fromkeys(("file", "cell", "line"))
    field_names = (
        "verdict",
        "statement",
        "source",
        "columns",
        "origin",
        "moved",
        "total",
        "largest",
    )
    message = f"{finding.evidence} {finding.advice}".replace("\n", " ").strip()
    return {**location, "message": message, **{name: fields.get(name) for name in field_names}}
