"""With real networks: the smallest Chronos-Bolt from the hub, and an untrained, tiny Chronos-2."""

import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

from backtest_pipeline import InputError, load_study, run_backtest
from backtest_pipeline.models.identity import build_identity
from backtest_pipeline.models.pretrained import network
from backtest_pipeline_tests import shops

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("chronos"), reason="it needs the extra `pretrained`"),
]
TINY = {"pretrained": "amazon/chronos-bolt-tiny"}
UNTRAINED = """
import sys, torch
from chronos.chronos2 import Chronos2Model
from chronos.chronos2.config import Chronos2CoreConfig
torch.manual_seed(0)
patches = dict.fromkeys(["input_patch_size", "input_patch_stride", "output_patch_size"], 4)
own = dict(context_length=64, quantiles=[n / 10 for n in range(1, 10)], **patches)
own["use_reg_token"] = True
sizes = dict(d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2, initializer_factor=1.0)
config = Chronos2CoreConfig(chronos_config=own, chronos_pipeline_class="Chronos2Pipeline", **sizes)
Chronos2Model(config).save_pretrained(sys.argv[1])
"""


def test_chronos_bolt_follows_a_wave_past_its_own_horizon_and_loads_once(tmp_path, monkeypatch):
    load = network.load_pipeline.__wrapped__

    def load_and_log(weights):
        with (tmp_path / "loads").open("a") as file:
            print(os.getpid(), file=file)
        return load(weights)

    monkeypatch.setattr(network, "load_pipeline", cache(load_and_log))
    hours = pd.date_range("2025-01-01", periods=24 * 40, freq="h")
    frame = shops.make_counting_series(hours).assign(
        y=100 + 50 * np.sin(2 * np.pi * hours.hour / 24)
    )
    origins = {"every": "day 06:00", "from": "2025-02-01", "to": "2025-02-03"}
    settings = {"models": {"tiny": TINY}, "quantiles": [0.05, 0.5, 0.95]}
    study = shops.make_single_source_study("1 hour", origins, 72, "5 hours", **settings)
    result = run_backtest(study, sources={"y": frame}, workers=1)
    rows = result.forecasts
    assert (result.verdict, result.ok, "tiny" in result.assumptions) == ("clean", True, False)
    assert result.metrics()["mae"][0] < 4  # an hour out of step gives 8
    assert (np.diff(rows[["q0.05", "q0.5", "q0.95"]], axis=1) > 0).all()
    assert len((tmp_path / "loads").read_text().split()) == 1
    assert "torch" not in sys.modules


def test_a_name_on_the_hub_stands_for_one_commit(tmp_path):
    from huggingface_hub import model_info

    def load_identity(**options):
        return build_identity(
            load_study(shops.write_study(tmp_path, models={"m": TINY | options})), "m"
        )

    first = load_identity()
    commit = model_info(TINY["pretrained"]).sha
    assert commit in str(first.settings) and load_identity(revision=commit).digest == first.digest
    with pytest.raises(InputError, match=r"line \d+: .*Check the name and the `revision`"):
        load_identity(revision="no-such-tag")


def test_chronos_2_uses_numeric_and_text_covariates_that_are_known_ahead(tmp_path):
    subprocess.run([sys.executable, "-c", UNTRAINED, tmp_path / "untrained"], check=True)
    tables = shops.make_frames()
    weather = tables["weather"].assign(sky=np.where(tables["weather"]["rain"] > 0, "wet", "dry"))
    ahead = weather["date"] >= "2024-04-01"
    weather["other_rain"] = weather["rain"].mask(ahead, 3)
    weather["other_sky"] = weather["sky"].mask(ahead, "wet")
    columns = ["rain", "other_rain", "sky", "other_sky"]
    models = {
        name: {"pretrained": "untrained", "features": {"columns": f"weather.{name}"}}
        for name in columns
    }
    settings = {"models": models, "origins": {"at": "2024-04-01 06:00"}}
    result = run_backtest(
        shops.write_study(tmp_path, tables | {"weather": weather}, **settings), workers=1
    )
    assert (result.failed_folds, result.verdict) == ([], "clean")
    assert result.metrics()["mae"].nunique() == 4
