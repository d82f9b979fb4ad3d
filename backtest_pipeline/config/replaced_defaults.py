"""Find the default features that a `features` block disables by replacing the defaults."""

from backtest_pipeline.config.study import Study


def find_replaced_defaults(study: Study, name: str) -> list[str]:
    """Return the feature keys that model `name` lacks, but would have with `defaults: true`."""
    model = study.models[name]
    block, current_features = (
        model.get_feature_override() or study.features,
        model.get_features(study),
    )
    if block is None or block.defaults or current_features is None:
        return []
    update = {"features": block.model_copy(update={"defaults": True})}
    with_defaults = model.model_copy(update=update).get_features(study)
    assert with_defaults
    return [key for key, value in with_defaults if value and not getattr(current_features, key)]
