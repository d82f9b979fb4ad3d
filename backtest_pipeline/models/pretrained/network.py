"""Run the network. Only workers import PyTorch: it loads slowly, and GPU state is not fork-safe."""

import shutil
import sys
import warnings
from functools import cache
from typing import Any

import numpy as np

from backtest_pipeline.models.pretrained.contexts import Batch
from backtest_pipeline.models.pretrained.weights import Weights


def can_use_gpu() -> bool:
    return sys.platform == "darwin" or any(map(shutil.which, ("nvidia-smi", "rocm-smi")))


@cache
def load_pipeline(weights: Weights) -> Any:
    """Load the pipeline onto the CPU, once per process."""
    import torch
    from chronos import BaseChronosPipeline
    from transformers.utils import logging

    logging.disable_progress_bar()
    # Rounding depends on the thread count, so batches run in parallel instead.
    torch.set_num_threads(1)
    return BaseChronosPipeline.from_pretrained(
        str(weights.fetch_directory()), dtype=torch.float32, use_safetensors=True
    )


class Network:
    def __init__(self, weights: Weights) -> None:
        import torch

        self._pipeline = load_pipeline(weights)
        self._supports_covariates = weights.supports_covariates()
        gpu = torch.accelerator.current_accelerator(check_available=True)
        self._pipeline.model.to(gpu or "cpu")
        self.is_sequential = gpu is not None
        # Beyond its native horizon the model forecasts autoregressively, which is intended.
        warnings.filterwarnings("ignore", "We recommend keeping prediction length")

    def predict_quantiles(self, batch: Batch) -> dict[float, np.ndarray]:
        """Return a (series, step) array for each quantile level."""
        import torch

        pipeline = self._pipeline
        with torch.inference_mode():
            if self._supports_covariates:
                inputs = [_build_series_input(batch, n) for n in range(len(batch.labels))]
                size = len(inputs) * (1 + len(batch.covariates))
                output = torch.cat(
                    pipeline.predict(inputs, batch.steps, batch_size=size, cross_learning=True)
                )
            else:
                output = pipeline.predict(torch.tensor(batch.labels).float(), batch.steps)
        return dict(zip(pipeline.quantiles, output.double().numpy().swapaxes(0, 1), strict=True))


def _build_series_input(batch: Batch, series_index: int) -> dict[str, Any]:
    start, end = np.argmax(~np.isnan(batch.labels[series_index])), batch.labels.shape[1]
    return {
        "target": batch.labels[series_index, start:],
        "past_covariates": {
            name: table[series_index, start:end] for name, table in batch.covariates.items()
        },
        "future_covariates": {
            name: table[series_index, end:] for name, table in batch.covariates.items()
        },
    }
