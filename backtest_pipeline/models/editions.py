"""The releases that changed a model's forecasts without a change to its settings.

Approvals remain valid across them, so a live study reports each once. Such a release appends an
entry to `CHANGES`. Never remove or reorder entries: stored records contain their count.
"""

from typing import NamedTuple

from backtest_pipeline.config.study import Study


class ForecastChange(NamedTuple):
    kind: str
    description: str


CHANGES = [
    ForecastChange(
        "estimator",
        "Unlike in release 0.1.0, estimators forecast the mean and have other default features, "
        "so forecasts of skewed sales rise.",
    ),
]


def get_edition() -> int:
    """Return the current edition number. Release 0.1.0 had edition 0."""
    return len(CHANGES)


def format_upgrade_notice(since_edition: int, study: Study, *names: str) -> str | None:
    """Describe the changes after `since_edition` that affect models `names` or their dependencies.

    Returns None if there are none.
    """
    affected = [
        (f'"{name}"', change.description)
        for name in names
        for change in CHANGES[since_edition:]
        if any(
            study.models[part].kind == change.kind
            for part in collect_model_dependencies(study, name)
        )
    ]
    if not affected:
        return None
    models, changes = map(dict.fromkeys, zip(*affected, strict=True))
    return (
        f"An upgrade of backtest-pipeline changed the forecasts of {', '.join(models)}. "
        f"{' '.join(changes)} See the changelog."
    )


def collect_model_dependencies(study: Study, name: str) -> set[str]:
    """Return `name` and, recursively, the names of its members and tuning candidates."""
    model = study.models[name]
    parts = [*model.list_members(), *model.build_candidates(name, study.training)]
    return {name}.union(*(collect_model_dependencies(study, part) for part in parts))
