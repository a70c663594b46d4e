"""Scores of rows whose truth is known only to lie beyond `y`: above at a side of 1, below at -1."""

import numpy as np


def capped(predictions: np.ndarray, y: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Predictions as they would have been recorded, so that only a certain error counts."""
    return np.where(sides * (predictions - y) > 0, y, predictions)


def chance_inside(log_beyond: np.ndarray, prob: float) -> np.ndarray:
    """The chance that a censored truth is in the central interval, given the mass beyond `y`.

    A calibrated truth is uniform over that mass (Haider, Hoehn, Davis and Greiner, 2020).
    """
    beyond, tail = np.exp(log_beyond).clip(1e-300), (1 - prob) / 2
    return (beyond.clip(tail, 1 - tail) - tail) / beyond
