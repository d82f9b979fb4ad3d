"""Show failed checks on a run's page.

Dagster marks a run successful if its steps are, whatever its checks found. So a tag lists the
failed checks, for the list of runs, and the log ends with their findings.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from backtest_pipeline.defs.deployment.liveness import hold_run_lock

_FAILED_CHECKS_TAG, _NO_FAILED_CHECKS = "failed_checks", "none"


@contextmanager
def track_run(context: dg.InitResourceContext) -> Iterator[None]:
    """Hold the run's lock during the block, then log and tag its failed checks."""
    instance, run = context.instance, context.run
    if not (instance and run and context.log):
        yield
        return
    # A re-execution inherits the tag.
    if _FAILED_CHECKS_TAG in run.tags and not _list_failed_checks(instance, run.run_id):
        instance.add_run_tags(run.run_id, {_FAILED_CHECKS_TAG: _NO_FAILED_CHECKS})
    with hold_run_lock(instance, run.run_id):
        yield
        failed = _list_failed_checks(instance, run.run_id)
        for check in failed:
            log = context.log.error if _is_error(check) else context.log.warning
            log(
                f"{check.check_name} failed on {check.asset_key.to_user_string()}.\n"
                f"{_get_finding(check)}"
            )
        if names := sorted({check.check_name for check in failed if _is_error(check)}):
            instance.add_run_tags(run.run_id, {_FAILED_CHECKS_TAG: ", ".join(names)})


def _list_failed_checks(instance: dg.DagsterInstance, run_id: str) -> list[dg.AssetCheckEvaluation]:
    """Return the failed checks of `run_id`. The last evaluation of each summarizes its origins."""
    kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION
    entries = instance.all_logs(run_id, of_type=kind)
    checks = [entry.get_dagster_event().asset_check_evaluation_data for entry in entries]
    last = {check.asset_check_key: check for check in checks}
    return [check for check in last.values() if not check.passed]


def _is_error(check: dg.AssetCheckEvaluation) -> bool:
    return check.severity == dg.AssetCheckSeverity.ERROR


def _get_finding(check: dg.AssetCheckEvaluation) -> str:
    finding = check.metadata.get("finding")
    return str(finding.value) if finding else check.description or ""
