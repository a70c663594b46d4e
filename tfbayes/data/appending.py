"""Putting new rows after earlier ones, in the form in which the user gave those."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data.frames import is_container
from tfbayes.data.reader import named_frame
from tfbayes.data.table import tidy_names


def appended(old: Any, new: Any) -> Any:
    """The rows of `old` and then of `new`, numbered anew. An encoder must have accepted both."""
    if isinstance(old, pd.DataFrame):
        names = list(tidy_names(old).columns)
        new = tidy_names(named_frame(new, names, "x"))[names].set_axis(old.columns, axis=1)
        declared = {name: kind for name, kind in old.dtypes.items() if kind == "category"}
        return pd.concat([old, new.astype(declared)], ignore_index=True)
    if isinstance(old, pd.Series):
        return appended(old.to_frame(0), pd.DataFrame(np.ravel(new)))[0].rename(old.name)
    if isinstance(old, Mapping):
        return {key: appended(part, new[key]) for key, part in old.items()}
    if is_container(old):
        parts = [appended(part, new[place]) for place, part in enumerate(old)]
        return parts if isinstance(old, list) else tuple(parts)
    old, new = np.asarray(old), np.asarray(new)
    return np.concatenate([old, new.reshape(len(new), *old.shape[1:])])
