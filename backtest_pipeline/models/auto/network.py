"""A small neural network that learns many quantiles at once.

scikit-learn's has no pinball loss, and its quantile models take a fit for each level.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import prod

import numpy as np

_HIDDEN_WIDTHS = (64, 64)
_BATCH_SIZE = 256
_MAX_STEPS, _VALIDATION_INTERVAL, _WARM_UP_STEPS = 600, 25, 20
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 1.0
_NOISE = 0.2  # input noise, so that a few inputs cannot identify a period
_VALIDATION_ROWS = 1500


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows of standardized inputs and labels. `rows` are drawn in proportion to their weights."""

    inputs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    rows: np.ndarray

    def draw_rows(self, random: np.random.Generator, *shape: int) -> np.ndarray:
        weights = self.weights[self.rows]
        counts = random.multinomial(prod(shape), weights / weights.sum())
        return random.permutation(self.rows.repeat(counts)).reshape(shape)


def compute_pinball_loss(
    forecasts: np.ndarray, labels: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Return each row's pinball loss, averaged over `levels`."""
    errors = labels[:, None] - forecasts
    return np.maximum(levels * errors, (levels - 1) * errors).mean(axis=1)


class QuantileNetwork:
    """Two ReLU layers and a linear skip connection. All weights are views of `parameters`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        widths = [inputs, *_HIDDEN_WIDTHS, outputs]
        shapes = [*pairwise(widths), (inputs, 1), *((width,) for width in widths[1:])]
        sizes, layers = list(map(prod, shapes)), len(widths) - 1
        self.parameters = np.zeros(sum(sizes), np.float32)
        parts = np.split(self.parameters, np.cumsum(sizes)[:-1])
        views = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        self.weights, self.skip_weights, self.biases = (
            views[:layers],
            views[layers],
            views[layers + 1 :],
        )

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self._compute_activations(inputs)[-1]

    def _compute_activations(self, inputs: np.ndarray) -> list[np.ndarray]:
        layers = [inputs]
        for weights, biases in zip(self.weights[:-1], self.biases, strict=False):
            layers.append(np.maximum(layers[-1] @ weights + biases, 0))
        return [
            *layers,
            layers[-1] @ self.weights[-1] + self.biases[-1] + inputs @ self.skip_weights,
        ]

    def write_gradient(
        self, inputs: np.ndarray, labels: np.ndarray, levels: np.ndarray, out: QuantileNetwork
    ) -> None:
        """Write the gradient of the pinball loss, summed over `levels`, into `out`."""
        *layers, forecasts = self._compute_activations(inputs)
        slopes = ((forecasts > labels[:, None]) - levels) / np.float32(len(labels))
        out.skip_weights[:] = inputs.T @ slopes.sum(axis=1, keepdims=True)
        ones = np.ones(len(labels), np.float32)  # a product is faster than a sum
        for n in reversed(range(len(layers))):
            np.matmul(layers[n].T, slopes, out=out.weights[n])
            np.matmul(ones, slopes, out=out.biases[n])
            if n:
                slopes = (slopes @ self.weights[n].T) * (layers[n] > 0)


def train_network(
    training: Sample, validation: Sample, levels: np.ndarray, seed: int
) -> QuantileNetwork:
    """Train with AdamW, and return the weights' running mean at its lowest validation loss."""
    random, levels, width = (
        np.random.default_rng(seed),
        levels.astype(np.float32),
        training.inputs.shape[1],
    )
    network, gradient, averaged, best, decays = (
        QuantileNetwork(width, len(levels)) for _ in range(5)
    )
    for weights in network.weights[:-1]:
        weights[:] = random.normal(0, len(weights) ** -0.5, weights.shape)
    for decay in (*decays.weights, decays.skip_weights):
        decay[:] = _WEIGHT_DECAY
    batches, validation_rows = (
        training.draw_rows(random, _MAX_STEPS, _BATCH_SIZE),
        validation.draw_rows(random, _VALIDATION_ROWS),
    )
    network.biases[-1][:] = np.quantile(training.labels[batches[:20]], levels)
    noise = _NOISE * random.standard_normal((4 * _BATCH_SIZE, width), np.float32)
    validation_inputs, validation_labels = (
        validation.inputs[validation_rows],
        validation.labels[validation_rows],
    )
    momentum, squares = np.zeros((2, len(network.parameters)), np.float32)
    lowest_loss, best_step = np.inf, 0
    for step, rows in enumerate(batches, 1):
        inputs = training.inputs[rows] + noise[random.integers(3 * _BATCH_SIZE) :][:_BATCH_SIZE]
        network.write_gradient(inputs, training.labels[rows], levels, gradient)
        momentum += 0.1 * (gradient.parameters - momentum)
        squares += 0.01 * (gradient.parameters**2 - squares)
        change = momentum / (np.sqrt(squares / (1 - 0.99**step)) + 1e-8)
        change += decays.parameters * network.parameters
        network.parameters -= _LEARNING_RATE * min(step / _WARM_UP_STEPS, 1) * change
        averaged.parameters += min(6 / step, 1) * (network.parameters - averaged.parameters)
        if step % _VALIDATION_INTERVAL:
            continue
        if (
            loss := compute_pinball_loss(
                averaged.predict(validation_inputs), validation_labels, levels
            ).mean()
        ) < lowest_loss:
            lowest_loss, best_step, best.parameters[:] = loss, step, averaged.parameters
        elif step > 1.5 * best_step + 2 * _VALIDATION_INTERVAL:
            break
    return best
