"""A network's posterior as a Keras model."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored, Values
from tfbayes.errors import ModelError
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.networks.heads import NOISE, Head
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.linearised.outputs import NUM_OUTPUT_DRAWS, standard_draws
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.ops.keras_backend import keras_for
from tfbayes.ops.networks import keras_call
from tfbayes.ops.networks.keras_internals import without_optimizer
from tfbayes.prediction.predictor import Fitted, Serving
from tfbayes.results.surrogates import Gaussian
from tfbayes.runtime.compiled.program import to_numpy


def predictive_model(network: BayesianNetwork, fitted: Fitted, request: Serving) -> Any:
    """A Keras model from the network's inputs to `[mean, variance]`, or to class probabilities."""
    from tfbayes.layers.serving import PosteriorPredictive  # Its import needs Keras.

    weights, head, fit = network.weights, network.head, fitted.surrogate
    extras, linearised, free = _extras(head, fitted, request), None, network.layout.free
    arrays: Values = {}
    if isinstance(fit, Linearised):
        values = free.from_columns(fit.loc if fit.centre is None else fit.centre)
        own = network.auxiliaries(free.from_columns(fit.loc))
        arrays, linearised = _covariance(network, fit)
    elif isinstance(fit, Gaussian) and fit.scale.ndim == 1:  # The layer makes its own draws.
        values, sds = free.from_columns(fit.loc), free.from_columns(fit.scale)
        arrays = {f"sd_{place}": sds[name] for name, place in weights.places.items()}
        # The root mean square of a log-normal noise scale.
        own = network.auxiliaries(values | {k: values[k] + sds[k] ** 2 for k in sds if k == NOISE})
        extras["num_draws"] = request.num_draws
    else:
        values = fitted.equal_draws(request.num_draws)
        own = {NOISE: network.noise_scale} if network.noise_scale is not None else {}
        own |= {name: _by_draw(head, name, values[name]) for name in network.learned_auxiliaries}
    arrays |= {"noise_variance": np.square(own.pop(NOISE))} if NOISE in own else {}
    arrays |= {f"own_{name}": value for name, value in own.items()}

    places, dtype = list(weights.places.values()), weights.dtype.name
    arrays = {name: np.asarray(value, dtype) for name, value in arrays.items()}
    uncertain = [values[name].astype(dtype) for name in weights.places]
    everything = keras_call.substitute(to_numpy(network.constants["fixed"]), places, uncertain)
    arrays |= {f"value_{place}": value for place, value in enumerate(everything)}
    specs = {name: [list(value.shape), value.dtype.name] for name, value in arrays.items()}
    joining = [[*head.joining.order], [*head.joining.logits], head.joining.manner]
    shapes = {"outputs": [*head.shape], "y": [*network.row_shape]}
    likelihood = {"name": head.name, "joining": joining, **shapes}
    bare = without_optimizer(weights.network)
    layer = PosteriorPredictive(bare, specs, places, likelihood, linearised, extras, dtype=dtype)
    for name, variable in layer.arrays.items():
        variable.assign(arrays[name])
    inputs = _inputs_like(keras_call.as_inputs(network.data["x"]))
    name = f"{weights.network.name}_predictive"
    return keras_for("to_keras").Model(inputs, layer(inputs), name=name)


def _by_draw(head: Head, name: str, draws: np.ndarray) -> np.ndarray:
    """Draws of a family's parameter, with axes for the rows and the outputs that share it."""
    shared = len(head.shape) - len(head.auxiliary_shape)
    return draws.reshape(-1, *[1] * (1 + shared), *head.shape_of(name))


def _covariance(network: BayesianNetwork, fit: Linearised) -> tuple[Values, Stored]:
    """The `arrays` and the `linearised` settings with which the layer predicts as the fit does."""
    used = fit.tensors or range(len(fit.blocks))
    arrays = {f"{key}_{at}": value for at in used for key, value in fit.blocks[at].items()}
    around = Linearisation(network, fit.loc, fit.joined, fit.tensors, fit.centre)
    arrays |= {f"step_{at}": step for at, step in enumerate(around.step or ())}
    if fit.blocks and not network.head.is_gaussian:
        arrays["z"] = standard_draws(fit.num_output_draws or NUM_OUTPUT_DRAWS, around.channels)
    how: Stored = {"joined": bool(fit.joined), "sequential": network.weights.sequential}
    how |= {"sites": around.sites} if around.sites > 1 else {}
    how |= {"shortcut": fit.shortcut} if fit.shortcut else {}
    return arrays, how | ({"quick": True} if fit.num_output_draws else {})


def _extras(head: Head, fitted: Fitted, request: Serving) -> Stored:
    if head.family is None or head.name not in FAMILIES:
        raise ModelError(
            "A likelihood given as a function is code, which a Keras file does not hold. Use a "
            "named likelihood, or use predict."
        )
    if request.interval and head.family.classes:
        raise ModelError("interval is for numbers, and y holds classes. Pass entropy=True instead.")
    if request.entropy and not head.family.classes:
        raise ModelError("entropy is for classes, and y holds numbers. Pass interval=0.9 instead.")
    calibration = fitted.calibration
    extras = {
        "interval": request.interval,
        "entropy": request.entropy,
        "spread": calibration and np.asarray(calibration.spread).tolist(),
        "width": calibration and request.interval and calibration.threshold(request.interval),
    }
    return {name: value for name, value in extras.items() if value}


def _inputs_like(x: Nest, name: str | None = None) -> Nest:
    if isinstance(x, dict):
        return {key: _inputs_like(part, key) for key, part in x.items()}
    if tf.nest.is_nested(x):
        return [_inputs_like(part) for part in x]
    return keras_for("to_keras").Input(tuple(x.shape[1:]), dtype=x.dtype.name, name=name)
