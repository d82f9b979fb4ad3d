"""Distinguish a probe's effect from the differences between runs on the same input."""

from collections.abc import Sequence

from backtest_pipeline.auditing.comparison import Change

REPEAT_COUNT = 5
SEED_ADVICE = "Seed it (random_state=0, default_rng(0)): noise can hide a small leak."
_NOISE_MARGIN = 6


def is_above_noise(change: Change, noise: Sequence[Change]) -> bool:
    if any(noise_change.reshaped for noise_change in noise):
        return False
    same_entry = [
        noise_change.largest for noise_change in noise if noise_change.entry == change.entry
    ]
    return change.largest > _NOISE_MARGIN * max(same_entry, default=0)
