"""A first filling of a table's gaps, by predictive mean matching.

Transforms, default priors and the pilot fit are learned from it. The posterior does not use it.
"""

import numpy as np
import pandas as pd
import scipy.spatial

from tfbayes.data import columns
from tfbayes.errors import ModelError

_ROUNDS, _MOST_INDICATORS = 3, 30


def filled(frame: pd.DataFrame, gaps: dict[str, np.ndarray]) -> pd.DataFrame:
    """Each gap takes the value of the row that the other columns make most like its own."""
    donors, every = {}, np.arange(len(frame))
    for name, is_gap in gaps.items():
        if frame[name][~is_gap].nunique() < 2:
            raise ModelError(
                f"Column '{name}' has fewer than two different values, so its gaps cannot be "
                "modelled. Leave it out. If an empty cell stands for a value, write that in."
            )
        donors[name] = np.where(is_gap, np.argmin(is_gap), every)
    numbers = {name: _standardised(column) for name, column in frame.items()}
    for name in [*gaps] * _ROUNDS:
        others = [own[donors.get(k, every)] for k, own in numbers.items() if k != name]
        matrix, known = np.column_stack([np.ones(len(frame)), *others]), every[~gaps[name]]
        predicted = matrix @ np.linalg.lstsq(matrix[known], numbers[name][known], 1e-6)[0]
        nearest = scipy.spatial.KDTree(predicted[known]).query(predicted[gaps[name]])[1]
        donors[name][gaps[name]] = known[nearest]
    found = {k: frame[k].iloc[rows].infer_objects().array for k, rows in donors.items()}
    return frame.assign(**found)


def _standardised(column: pd.Series) -> np.ndarray:
    """Numbers by their ranks, and the commonest labels as indicators. A gap is 0."""
    is_gap = columns.is_missing(column)
    if pd.api.types.is_numeric_dtype(column[~is_gap].infer_objects()):
        ranks = column[~is_gap].astype(float).rank(pct=True).to_numpy()[:, None]
    else:
        labels = column[~is_gap].astype(str)
        ranks = labels.to_numpy()[:, None] == np.array(
            labels.value_counts().index[:_MOST_INDICATORS]
        )
    found = np.zeros((len(column), ranks.shape[1]))
    found[~is_gap] = ranks - ranks.mean(0)
    return found
