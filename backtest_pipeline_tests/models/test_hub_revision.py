"""These use a hub cache on disk that has every file, so nothing is downloaded."""

import pytest

from backtest_pipeline.models.pretrained import weights

FIRST_COMMIT, SECOND_COMMIT = "a" * 40, "b" * 40


@pytest.mark.parametrize("revision", [None, "main", "v1"])
def test_a_revision_does_not_follow_the_shared_cache_ref(tmp_path, monkeypatch, revision):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(weights, "find_spec", lambda _: True)
    repository = tmp_path / "models--amazon--chronos-2"
    (repository / "refs").mkdir(parents=True)
    for commit in (FIRST_COMMIT, SECOND_COMMIT):
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        (snapshot / "config.json").write_text("{}")
        (repository / "refs" / (revision or "main")).write_text(commit)
        assert (
            weights.Weights.from_name("amazon/chronos-2", revision, tmp_path).revision
            == FIRST_COMMIT
        )
    explicit = weights.Weights.from_name("amazon/chronos-2", SECOND_COMMIT, tmp_path)
    assert explicit.revision == SECOND_COMMIT
