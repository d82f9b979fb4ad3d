"""A model's verdict, which covers all of the study's origins, whichever were requested."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from backtest_pipeline.auditing.findings import AuditResult, Finding
from backtest_pipeline.verdicts import DISQUALIFYING, FAULTS, get_worst_verdict


@dataclass(frozen=True)
class Verdict:
    name: str
    overall: AuditResult
    # None where the audit was off, or the model failed and so left nothing to audit.
    by_origin: Mapping[pd.Timestamp, AuditResult | None]

    @property
    def is_disqualified(self) -> bool:
        return self.name in DISQUALIFYING


def compute_verdict(
    origins: Sequence[pd.Timestamp],
    results_by_origin: Mapping[pd.Timestamp, Sequence[AuditResult]],
    code_result: AuditResult | None,
    members: Sequence[Verdict],
    failed: Collection[pd.Timestamp],
    audited: bool,
    has_internal_members: bool,
) -> Verdict:
    """A fault at one origin applies to every origin, and to every model that uses this one.

    Args:
        results_by_origin: the audits at each origin, including those that only calibrate.
        code_result: the audit that applies to all origins.
        failed: the origins at which the model gave no forecast.
        has_internal_members: `members` are its own candidates, of which some may be constant.
    """
    combined = {
        origin: AuditResult.from_parts(results)
        for origin, results in sorted(results_by_origin.items())
    }
    global_findings = [
        f for result in combined.values() for f in result.findings if f.verdict in FAULTS
    ]
    inherited = [finding for member in members for finding in member.overall.findings]
    global_findings += [
        finding for finding in inherited if not (has_internal_members and finding.is_unmoved)
    ]
    global_findings += code_result.findings if code_result else []
    by_origin: dict[pd.Timestamp, AuditResult | None] = {}
    for origin in origins:
        origin_result = combined.get(origin, AuditResult())
        origin_result = AuditResult.from_parts(
            [origin_result, replace(code_result, findings=[])] if code_result else [origin_result]
        )
        origin_result = replace(
            origin_result,
            findings=origin_result.findings
            + _select_worse_findings(global_findings, origin_result.verdict),
        )
        has_verdict = origin_result.verdict in FAULTS or (audited and origin not in failed)
        by_origin[origin] = origin_result if has_verdict else None
    results = [result for result in by_origin.values() if result]
    overall = AuditResult.from_parts([*results, AuditResult(global_findings if results else [])])
    name = overall.verdict if results else "inconclusive" if audited else "unaudited"
    return Verdict(name, overall, by_origin)


def _select_worse_findings(findings: list[Finding], verdict: str) -> list[Finding]:
    """Return the worst `findings` of the first origin that has any, if worse than `verdict`."""
    worst_verdict = get_worst_verdict(finding.verdict for finding in findings)
    if get_worst_verdict([worst_verdict, verdict]) == verdict:
        return []
    worst_findings = [finding for finding in findings if finding.verdict == worst_verdict]
    return [finding for finding in worst_findings if finding.origin == worst_findings[0].origin]
