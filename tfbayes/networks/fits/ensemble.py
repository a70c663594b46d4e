"""Trained networks of one shape, as equal draws of their weights."""

from typing import Any

import numpy as np

from tfbayes.annotations import Values
from tfbayes.data.rows.nests import some_rows
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import ModelError
from tfbayes.inference.core.run import Run
from tfbayes.networks.fits.training import estimate_auxiliaries
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import calibrated
from tfbayes.ops.networks import keras_call
from tfbayes.results.posterior import Posterior

_JUDGED_ROWS, _COMPARED_ROWS = 4096, 16
_UNCHECKED = (
    "An ensemble is not drawn from the posterior: its spread shows only where its members "
    "disagree. Judge the predictions on held-out rows, with validation or score.",
)


def differ_in_state(networks: list[Any]) -> bool:
    """Whether variables that are not trained, such as a moving mean, differ between them."""
    first, *others = (network.non_trainable_weights for network in networks)
    pairs = (pair for other in others for pair in zip(first, other, strict=False))
    return not all(np.array_equal(one.numpy(), other.numpy()) for one, other in pairs)


def as_draws(run: Run[BayesianNetwork], networks: list[Any]) -> Posterior:
    network = run.problem.structure
    rows = network.unweighted_rows(_JUDGED_ROWS)
    members = [_values(network, each, place) for place, each in enumerate(networks)]
    y = rows["soft_labels" if "soft_labels" in rows else "y"].numpy()
    outputs = [network.all_outputs(member, rows["x"]) for member in members]
    for member in members if network.learned_auxiliaries else ():
        own = network.auxiliaries(estimate_auxiliaries(network, member)[0])
        member |= {name: own[name].numpy() for name in network.learned_auxiliaries}
    draws = {name: np.stack([member[name] for member in members])[None] for name in members[0]}
    doubts = []
    if poor := [at for at, each in enumerate(outputs) if network.head.explained(each, y) <= 0]:
        sentence = f"The networks at {poor} fit the rows no better than a constant."
        doubts.append(Doubt("untrained", f"{sentence} Train them first, on this x and y."))
    if all(np.array_equal(each, outputs[0]) for each in outputs):
        sentence = "The networks all give the same outputs, so they show no uncertainty."
        doubts.append(Doubt("stuck", f"{sentence} Train each from its own initial weights."))
    report = run.report(doubts, network.facts | {"num_members": len(members)}, unchecked=_UNCHECKED)
    return calibrated(Posterior(report, draws), network)


def _values(network: BayesianNetwork, member: Any, place: int) -> Values:
    """Read a member's weights, and check that its architecture is the first member's."""
    shapes = [tuple(variable.shape) for variable in member.weights]
    wanted = [tuple(variable.shape) for variable in network.weights.network.weights]
    remedy = "Build them all with one function, or with keras.models.clone_model."
    if shapes != wanted:
        raise ModelError(
            f"The network at {place} has weights of shapes {shapes}, and the first has {wanted}. "
            f"{remedy}"
        )
    weights = [variable.numpy() for variable in member.weights]
    if not all(np.isfinite(each).all() for each in weights):
        raise ModelError(f"The network at {place} has diverged in training. Leave it out.")
    values = {name: weights[at] for name, at in network.weights.places.items()}
    x = some_rows(network.data["x"], _COMPARED_ROWS)
    own = network.head.joining.join(keras_call.plain_call(member, x)).numpy().ravel()
    as_first = network.outputs(values, x, network.constants).numpy().ravel()
    if not np.allclose(own, as_first, 1e-3, 1e-3 * own.std()):
        raise ModelError(
            f"The network at {place} computes something else than the first would with its "
            f"weights, so their layers or activations differ. {remedy}"
        )
    return values
