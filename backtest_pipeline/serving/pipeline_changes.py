"""Detect changes to the serving pipeline since the last issue."""

import pandas as pd

from backtest_pipeline.config.study import Study
from backtest_pipeline.config.timing.origins import format_origin
from backtest_pipeline.launch.approval import (
    Decision,
    compute_decision_id,
    get_holdout_record,
    is_still_approved,
)
from backtest_pipeline.models.editions import format_upgrade_notice, get_edition
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.runtime.dependencies import find_changed_inputs
from backtest_pipeline.serving.issued import Issue, PipelineRecord


class PipelineChanges:
    """Compares the pipeline with `last_issue`. `served` maps each serving model to its inputs."""

    def __init__(
        self,
        study: Study,
        decision: Decision | None,
        served: dict[str, dict[str, str]],
        last_issue: Issue | None,
    ) -> None:
        self._study, self._decision, self._last_issue = study, decision, last_issue
        self._served = {name: inputs for name, inputs in served.items() if name in study.models}
        self._digests = {name: build_identity(study, name).digest for name in self._served}
        self._previous = last_issue.pipeline if last_issue else None
        self._decision_id = compute_decision_id(decision) if decision else None

    def build_record(self) -> PipelineRecord:
        """Return the current record. A model that could not serve keeps its previous entry."""
        previous, name = self._previous, self._study.baseline_model
        digest = build_identity(self._study, name).digest
        previous_inputs = previous.inputs if previous and previous.digest == digest else {}
        editions = dict.fromkeys(self._digests.values(), get_edition())
        return PipelineRecord(
            baseline=name,
            digest=digest,
            inputs=self._served.get(name, previous_inputs),
            decision=self._decision_id,
            edition=get_edition(),
            editions=(previous.editions if previous else {}) | editions,
        )

    def find_unapproved_change(self) -> str | None:
        """Return a description of a change that no decision covers, or None.

        Changes to the approved model are not reported here, since they end its approval.
        """
        if self._last_issue is None:
            return None
        if self._is_decision_missing():
            return (
                f'The decision "{self._last_issue.decision}" that the last forecast followed is '
                f"gone, with no rollback. Restore {get_holdout_record(self._study).directory}."
            )
        if change := self._describe_baseline_change():
            return f"{change}, with no decision. If that was not meant, undo it."
        return None

    def _is_decision_missing(self) -> bool:
        assert self._last_issue
        if self._last_issue.decision is None or self._has_same_decision():
            return False
        decisions = [
            entry.spent.decision for entry in get_holdout_record(self._study).read() if entry.spent
        ]
        return (
            self._previous.decision not in [*map(compute_decision_id, decisions)]
            if self._previous
            else not decisions
        )

    def _has_same_decision(self) -> bool:
        assert self._last_issue
        if self._previous:
            return self._previous.decision == self._decision_id
        return self._last_issue.decision == (self._decision and self._decision.decision)

    def _describe_baseline_change(self) -> str | None:
        assert self._last_issue
        name, previous = self._study.baseline_model, self._previous
        if name not in self._served or not self._has_same_decision():
            return None
        if self._is_approved(name, "launch"):  # It was made the baseline, to be challenged.
            return None
        if previous is None:  # Release 0.1.0 stored only the model names.
            is_new = name not in self._last_issue.models and self._last_issue.decision != "launch"
            return (
                f'The baseline is now "{name}"'
                if is_new and not self._last_issue.withheld
                else None
            )
        if self._digests[name] == previous.digest:
            changed = ", ".join(find_changed_inputs(previous.inputs, self._study.directory)[:5])
            return f'The baseline "{name}" reads a changed {changed}' if changed else None
        if name != previous.baseline:
            return f'The baseline is now "{name}" and not "{previous.baseline}"'
        return f'The settings, features or code of the baseline "{name}" changed'

    def _is_approved(self, name: str, *outcomes: str) -> bool:
        decision = self._decision
        if decision is None or decision.model != name or decision.decision not in outcomes:
            return False
        return is_still_approved(self._study, decision)

    def list_notices(self, origin: pd.Timestamp) -> list[str]:
        """Return the changes that invalidate neither forecast nor approval, each only once."""
        notices = [notice for name in self._served for notice in self._list_upgrade_notices(name)]
        if self._last_issue:
            last_origin = pd.Timestamp(self._last_issue.origin).tz_convert(self._study.timezone)
            if not self._study.origins.list_scheduled_times(
                last_origin, last_origin, self._study.timezone
            ):
                notices.append(
                    f"The origins have moved: this forecast is from {format_origin(origin)}, and "
                    f"the one before from {format_origin(last_origin)}."
                )
        return notices

    def _list_upgrade_notices(self, name: str) -> list[str]:
        decision, previous = self._decision, self._previous
        is_approved = self._is_approved(name, "launch", "canary")
        if decision and is_approved:
            previous_edition = decision.edition
        else:
            previous_edition = (
                previous.edition if previous else 0 if self._last_issue else get_edition()
            )
        previous_edition = max(
            previous_edition, previous.editions.get(self._digests[name], 0) if previous else 0
        )
        notice = format_upgrade_notice(previous_edition, self._study, name)
        approval = " It keeps its approval, which was won before that." if is_approved else ""
        return [notice + approval] if notice else []
