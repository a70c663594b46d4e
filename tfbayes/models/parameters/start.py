"""Starting points: from the user's `init`, or from draws of the prior, with checks on both."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Bijector, Nest, Values
from tfbayes.data.alignment import in_order
from tfbayes.errors import ModelError
from tfbayes.models.parameters import trees
from tfbayes.models.parameters.coupled import JointBijectorLayout
from tfbayes.models.parameters.distributions import Independent, Named, kind_of
from tfbayes.models.parameters.layout import Layout, float_dtype
from tfbayes.models.parameters.schema import LONE_NAME, Schema
from tfbayes.models.parameters.supports import Correlation, Covariance, Simplex

tfb = tfp.bijectors

_NUM_DRAWS = 21


def typical_start(named: Named, layout: Layout) -> np.ndarray:
    """Zero for each coordinate where that is plausible, else the median of some draws."""
    draws = named.sample(_NUM_DRAWS, tf.constant((0, 0)))
    flat = layout.unconstrain(draws)
    _check_round_trip(named, layout, draws, layout.constrain(tf.identity(flat)))
    for name, part in named.parts.items() if isinstance(named, Independent) else ():
        is_nan = np.isnan(part.log_prob(draws[name]))
        if is_nan.any() and is_nan[np.isfinite(flat).all(axis=1)].sum() > 1:
            raise ModelError(
                f"'{name}' has a {kind_of(part)} distribution, whose log density in TFP is NaN at "
                "its own draws. Check its numbers, or choose another distribution."
            )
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
        if (labels := schema.coordinates.get(name)) and isinstance(value, pd.Series):
            value = in_order(value.rename(str).to_dict(), labels, "init") or value
        array = _initial_value(name, value, layout.dtype)
        if array.shape not in ((), schema.shapes[name]):
            raise ModelError(
                f"init gives '{name}' the shape {array.shape}, but it has {schema.shapes[name]}."
            )
        values[name] = np.broadcast_to(array, schema.shapes[name])
    fixed = {name: np.full(shape, name in given) for name, shape in layout.free.shapes.items()}
    return flat_start(layout, values), layout.free.to_columns(fixed)


def layout_from_init(init: Any, constraints: Any, dtype: Any) -> tuple[Layout, Values]:
    """The layout that `init` and `constraints` describe, and `init` as named arrays."""
    constraints = _by_part(constraints)
    is_joint = _is_joint(constraints)
    guide = constraints.inverse_min_event_ndims if is_joint else constraints
    tree = trees.tree_of(init, guide)
    given = {LONE_NAME: init} if (lone := isinstance(tree, str)) else dict(trees.leaves(tree, init))
    if len(given) < len(tf.nest.flatten(tree)):
        raise ModelError(f"Two parts of init would have one name, among {list(given)}. Rename one.")
    if dtype is None:
        wide = any(getattr(value, "dtype", None) == "float64" for value in given.values())
        dtype = tf.float64 if wide else tf.float32
    dtype = float_dtype(dtype)
    values = {name: _initial_value(name, value, dtype) for name, value in given.items()}
    is_flat = isinstance(tree, Mapping) and all(isinstance(each, str) for each in tree.values())
    shapes = {name: value.shape for name, value in values.items()}
    schema = Schema(shapes, lone, tree=None if lone or is_flat else tree)
    if is_joint and not lone:
        return JointBijectorLayout(schema, constraints, dtype, values), values
    bijectors = _named_constraints(constraints, LONE_NAME if lone else tree, schema)
    return Layout(schema, dict(bijectors), dtype), values


def _by_part(constraints: Any) -> Any:
    return constraints.bijectors if isinstance(constraints, tfb.JointMap) else constraints


def _is_joint(constraints: Any) -> bool:
    is_bijector = isinstance(constraints, tfb.Bijector)
    return is_bijector and tf.nest.is_nested(constraints.inverse_min_event_ndims)


def _initial_value(name: Any, value: Any, dtype: tf.DType) -> np.ndarray:
    try:
        if value is None:
            raise TypeError("a value must be given")
        array = np.array(value, dtype.as_numpy_dtype)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"init must be a number, an array or a nest of them, but {name!r} is not: {error}"
        ) from error
    if not np.isfinite(array).all():
        raise ModelError(f"The starting value of '{name}' is not finite. Give finite numbers.")
    return array


def _named_constraints(given: Any, tree: Nest, schema: Schema) -> Iterator[tuple[str, Bijector]]:
    """The bijector of each name in `tree` that has one. A dict may leave parts out."""
    if (given := _by_part(given)) is None:
        return
    if schema.lone and isinstance(given, Mapping):
        tree = {LONE_NAME: tree}
    if isinstance(tree, str):
        if not isinstance(given, tfb.Bijector) or _is_joint(given):
            raise ModelError(
                f"The constraint on '{tree}' must be a TFP bijector of one array, such as "
                f"tfb.Exp() for a positive value, not {given!r}."
            )
        yield tree, given
        return
    parts, named = dict(trees.items(tree)), dict(trees.items(given))
    if not isinstance(given, Mapping):
        is_named = isinstance(tree, Mapping) and not hasattr(given, "_fields")
        if is_named or len(named) != len(parts):
            raise ModelError(
                f"init has the parts {list(parts)}, so constraints must be a dict of bijectors by "
                "name, mirror its structure, or be one joint bijector of all the parameters."
            )
        if not (hasattr(given, "_fields") and set(named) == set(parts)):
            named = dict(zip(parts, given, strict=True))
    for key, part in named.items():
        if key not in parts:
            raise ModelError(
                f"constraints names '{key}', which is not in init. The parameters are "
                f"{', '.join(schema.shapes)}."
            )
        yield from _named_constraints(part, parts[key], schema)


def _check_batch_shape(name: str, bijector: Bijector, shape: tuple[int, ...]) -> None:
    try:
        fits = bijector.experimental_batch_shape(x_event_ndims=len(shape)) == ()
    except NotImplementedError:  # A user's own bijector need not say.
        return
    except ValueError:
        fits = False
    if not fits:
        raise ModelError(
            f"The constraint on '{name}' has more axes than the parameter, whose shape is {shape}. "
            "Give init one value for each bound."
        )


def flat_start(layout: Layout, values: Values) -> np.ndarray:
    """`values` as a flat vector, checked to lie inside their constraints."""
    tensors = {name: tf.constant(value, layout.dtype) for name, value in values.items()}
    for name, bijector in layout.bijectors.items():
        _check_batch_shape(name, bijector, layout.free.shapes[name])
    try:
        flat = layout.unconstrain(tensors)
        back = layout.constrain(tf.identity(flat))
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise ModelError(
            f"The constraints on {', '.join(layout.bijectors or values)} do not accept the "
            f"starting values. Their own numbers must be {layout.dtype.name}, like the "
            f"parameters: {error}"
        ) from error
    free = layout.split(flat)
    for name, value in values.items():
        is_inside = np.isfinite(free.get(name, 0)).all()
        if not (is_inside and np.allclose(back[name], value, 1e-3, 1e-6)):
            raise ModelError(
                f"The starting value of '{name}', {np.array2string(np.asarray(value), threshold=8)}"
                ", is on or outside the boundary of its constraint. Start strictly inside it."
            )
    return flat.numpy()
