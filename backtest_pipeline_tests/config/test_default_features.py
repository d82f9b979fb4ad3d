import pytest

from backtest_pipeline.models.identity import build_identity
from backtest_pipeline_tests import shops

MONTH = {"defaults": True, "calendar": "month"}


def resolve_model_features(block, model=shops.RIDGE, **changes):
    study = shops.make_study(features=block, models={"m": model}, **changes)
    return study.models["m"].get_features(study)


@pytest.mark.parametrize("model", [shops.RIDGE, {"method": "auto"}])
def test_a_block_with_defaults_adds_to_what_the_model_gets_without_one(model):
    defaults = resolve_model_features(None, model, holidays="CH")
    expected = defaults.model_copy(update={"calendar": ("weekday", "month")})
    assert resolve_model_features(MONTH, model, holidays="CH") == expected
    assert (
        resolve_model_features({"trend": True}, model | {"features": MONTH}, holidays="CH")
        == expected
    )


def test_a_block_without_defaults_replaces_them():
    assert resolve_model_features({"calendar": "month"}).model_dump(exclude_defaults=True) == {
        "calendar": ("month",)
    }


def test_a_pretrained_model_keeps_its_own_defaults():
    block = {"defaults": True, "latest": "weather.rain"}
    actual = resolve_model_features(None, {"pretrained": "amazon/chronos-2", "features": block})
    assert actual.model_dump(exclude_defaults=True) == {
        "all_columns": True,
        "latest": ("weather.rain",),
    }


@pytest.mark.parametrize("model", [shops.RIDGE, {"method": "auto"}])
def test_a_default_can_be_dropped(model):
    assert resolve_model_features({"defaults": True}, model).last_year
    actual = resolve_model_features({"defaults": True, "last_year": False, "calendar": []}, model)
    assert (actual.last_year, actual.calendar, actual.staleness) == (False, (), True)


def test_whatever_changes_the_features_makes_another_model():
    studies = [
        shops.make_study(features={"calendar": "month"}),
        shops.make_study(features=MONTH),
        shops.make_study(features=MONTH | {"last_year": False}),
        shops.make_study(features=MONTH, holidays="CH"),
    ]
    assert len({build_identity(study, "ridge").digest for study in studies}) == 4
