from ruamel.yaml import YAML

from backtest_pipeline import assert_study_is_clean
from backtest_pipeline_tests import shops
from backtest_pipeline_tests.manual.reader import ROOT, extract_code_blocks


def test_the_manuals_own_models_pass_the_audit_and_beat_last_week(tmp_path):
    code = dict(extract_code_blocks((ROOT / "docs" / "reference" / "models.md").read_text("utf-8")))
    (tmp_path / "autoregression.py").write_text(code["python"])
    settings = YAML(typ="safe").load(code["yaml"])
    study = shops.write_study(tmp_path, origins={"at": ["2024-04-15 06:00"]}, **settings)

    result = assert_study_is_clean(study)

    assert result.verdicts == dict.fromkeys(["last_week", "autoregression", "lightgbm"], "clean")
    assert len(result.forecasts) == 3 * 3 * 7
    assert not result.forecasts["fallback"].any()
    errors = result.metrics().set_index("model")["mae"]
    assert errors.idxmax() == "last_week"
