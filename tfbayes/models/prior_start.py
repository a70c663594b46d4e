"""What a prior's own draws tell: whether its bijectors can be trusted, and where to start."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes.annotations import Values
from tfbayes.data.alignment import in_order
from tfbayes.errors import ModelError
from tfbayes.models.distributions import Independent, Named, kind_of
from tfbayes.models.layout import Layout, flat_start, initial_value
from tfbayes.models.supports import Correlation, Covariance, Simplex

_NUM_DRAWS = 21
# Each round of candidates is drawn in towards the usual start by this factor, since the draws of a
# vague prior overflow.
_SPREADS = (1.0, 0.1, 1.0, 0.01, 1.0, 1.0)
_CANDIDATES_A_ROUND = 256


def typical_start(named: Named, layout: Layout) -> np.ndarray:
    """Zero for each coordinate where that is plausible, else the median of some draws."""
    draws = named.sample(_NUM_DRAWS, tf.constant((0, 0)))
    flat = layout.unconstrain(draws)
    _check_round_trip(named, layout, draws, layout.constrain(tf.identity(flat)))
    _check_density(named, draws, np.isfinite(flat).all(axis=1))
    low, median, high = np.sort(flat.numpy(), axis=0)[[1, _NUM_DRAWS // 2, -2]]
    usable = np.isfinite(low) & np.isfinite(high) & ((low > 0) | (high < 0))
    return np.where(usable, median, np.zeros_like(median))


def _check_round_trip(named: Named, layout: Layout, draws: Values, back: Values) -> None:
    for name in draws:
        before, after = (np.reshape(each[name], (_NUM_DRAWS, -1)) for each in (draws, back))
        with np.errstate(all="ignore"):
            size = np.abs(before) + np.median(np.abs(before), axis=0)
            lost = ~(np.abs(after - before) <= 0.01 * size + 1e-30) & np.isfinite(before)
        # These reach their whole support, but give NaN for a draw that rounding put on its edge.
        if isinstance(layout.bijectors.get(name), Simplex | Correlation | Covariance):
            lost &= np.isfinite(after)
        # One draw may be lost to rounding far out in a tail.
        if (count := int(lost.any(axis=1).sum())) > 1:
            part = named.distributions({key: value[0] for key, value in draws.items()}).get(name)
            raise ModelError(
                f"'{name}' has a {'joint' if part is None else kind_of(part)} distribution, whose "
                f"default bijector in TFP cannot reach {count} of {_NUM_DRAWS} of its own draws. "
                "Choose another distribution, or write a Target with constraints that cover them."
            )


def _check_density(named: Named, draws: Values, is_inside: np.ndarray) -> None:
    for name, part in named.parts.items() if isinstance(named, Independent) else ():
        is_nan = np.isnan(part.log_prob(draws[name]))
        if is_nan.any() and is_nan[is_inside].sum() > 1:
            raise ModelError(
                f"'{name}' has a {kind_of(part)} distribution, whose log density in TFP is NaN at "
                "its own draws. Check its numbers, or choose another distribution."
            )


def start_with(layout: Layout, start: np.ndarray, init: Any) -> tuple[np.ndarray, np.ndarray]:
    """`start` with the values that `init` names, and a mask of the coordinates that those fix."""
    schema = layout.schema
    if not isinstance(init, Mapping) and not schema.lone:
        raise ModelError(f"init must be a dict with some of the names {list(schema.shapes)}.")
    values = {k: np.asarray(v) for k, v in layout.constrain(tf.constant(start)).items()}
    given = init if isinstance(init, Mapping) else schema.unpack(init)
    for name, value in given.items():
        if name not in schema.shapes:
            raise ModelError(
                f"init names '{name}', which is not in the prior. The parameters are "
                f"{', '.join(schema.shapes)}."
            )
        array = initial_value(name, _by_label(value, schema.coordinates.get(name)), layout.dtype)
        if array.shape not in ((), schema.shapes[name]):
            raise ModelError(
                f"init gives '{name}' the shape {array.shape}, but it has {schema.shapes[name]}."
            )
        values[name] = np.broadcast_to(array, schema.shapes[name])
    fixed = {name: np.full(shape, name in given) for name, shape in layout.free.shapes.items()}
    return flat_start(layout, values), layout.free.to_columns(fixed)


def _by_label(value: Any, labels: list[str] | None) -> Any:
    if labels and isinstance(value, pd.Series):
        return in_order(value.rename(str).to_dict(), labels, "init") or value
    return value


def other_starts(
    sample: Callable[[int, tf.Tensor], Values],
    layout: Layout,
    start: np.ndarray,
    fixed: np.ndarray | bool,
) -> Iterator[np.ndarray]:
    """Batches of flat draws of a prior, in which the `fixed` coordinates stay at `start`."""
    for index, spread in enumerate(() if np.all(fixed) else _SPREADS):
        draws = layout.unconstrain(sample(_CANDIDATES_A_ROUND, tf.constant((1, index)))).numpy()
        points = np.where(fixed, start, start + spread * (draws - start))
        yield points[np.isfinite(points).all(axis=1)]
