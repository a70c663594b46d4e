"""Bijectors as plain values, so that a loaded approximation can draw without its model."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Nest, Stored
from tfbayes.models.parameters.supports import Angle, Correlation, Covariance, Simplex

tfb = tfp.bijectors

# A file can name these and nothing else. Each is listed with the arguments that define it.
_KNOWN: dict[str, tuple[str, ...]] = {
    "Angle": ("low", "centre"),
    "Chain": ("bijectors",),
    "Correlation": ("as_factor",),
    "Covariance": ("as_factor",),
    "Cumsum": ("axis",),
    "FillScaleTriL": ("diag_bijector", "diag_shift"),
    "FillTriangular": ("upper",),
    "Invert": ("bijector",),
    "Scale": ("scale", "log_scale"),
    "Shift": ("shift",),
    "Sigmoid": ("low", "high"),
    "Softplus": ("hinge_softness", "low"),
    "TransformDiagonal": ("diag_bijector",),
    # These take no arguments.
    **dict.fromkeys(["Exp", "Identity", "Reciprocal", "Square", "Tanh"], ()),
    **dict.fromkeys(["Ascending", "Simplex", "SoftmaxCentered"], ()),
    **dict.fromkeys(["CholeskyOuterProduct", "CorrelationCholesky"], ()),
}
_OWN = {each.__name__: each for each in (Angle, Correlation, Covariance, Simplex)}


def describe(value: Nest) -> Stored:
    """Turn nested bijectors and numbers into plain values. Unknown ones raise `LookupError`."""
    if isinstance(value, tfb.Bijector):
        name = type(value).__name__.lstrip("_")
        if not type(value).__module__.startswith(("tensorflow_probability.", "tfbayes.")):
            raise LookupError(name)
        return {"name": name, "arguments": describe({k: value.parameters[k] for k in _KNOWN[name]})}
    if isinstance(value, dict):
        return {key: describe(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [describe(part) for part in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return np.asarray(tf.convert_to_tensor(value))


def restore(value: Stored) -> Nest:
    if isinstance(value, dict) and isinstance(value.get("name"), str) and "arguments" in value:
        arguments = {key: restore(value["arguments"][key]) for key in _KNOWN[value["name"]]}
        return (_OWN.get(value["name"]) or getattr(tfb, value["name"]))(**arguments)
    if isinstance(value, dict):
        return {key: restore(part) for key, part in value.items()}
    return [restore(part) for part in value] if isinstance(value, list) else value
