"""Putting new rows after earlier ones, in the form in which the user gave those."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data.frames import as_pandas, is_container
from tfbayes.data.reader import named_frame
from tfbayes.data.table import tidy_names
from tfbayes.errors import ModelError


def appended(old: Any, new: Any, count: int) -> Any:
    """Both, numbered anew. An encoder has accepted `new`, which has `count` rows."""
    old, new = as_pandas(old), as_pandas(new)
    if old is None:
        return None
    if isinstance(old, pd.DataFrame):
        names = list(tidy_names(old).columns)
        new = tidy_names(named_frame(new, names, "x"))
        pairs = zip(old.items(), names, strict=True)
        return pd.DataFrame({k: appended(column, new[name], count) for (k, column), name in pairs})
    if isinstance(old, pd.Series):
        if isinstance(new, pd.DataFrame):
            new = new[old.name] if old.name in new else new.iloc[:, 0]
        new = new if isinstance(new, pd.Series) else pd.Series(np.reshape(new, count))
        new = new.astype(old.dtype) if old.dtype == "category" else new
        return pd.concat([old, new], ignore_index=True).rename(old.name)
    if isinstance(old, Mapping):
        parts = new if isinstance(new, Mapping | pd.DataFrame) else dict(zip(old, new, strict=True))
        return {key: appended(part, parts[key], count) for key, part in old.items()}
    if is_container(old):
        parts = [appended(part, new[place], count) for place, part in enumerate(old)]
        return parts if isinstance(old, list) else tuple(parts)
    old, new = np.asarray(old), np.asarray(new)
    if new.size != count * old[:1].size:
        raise ModelError(
            f"The new rows have shape {new.shape[1:]}, and the model's have {old.shape[1:]}. Give "
            "them in the same form."
        )
    return np.concatenate([old, new.reshape(count, *old.shape[1:])])
