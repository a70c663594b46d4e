"""A network with some rows held out, although its weights may have been trained on them."""

import numpy as np

from tfbayes.data.rows.nests import censored_sides
from tfbayes.data.rows.rows import Rows
from tfbayes.inference.core.run import Run
from tfbayes.models.problem import Problem
from tfbayes.networks.fits.start import trained
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.problem import bind


def on_rows(network: BayesianNetwork, given: Rows) -> Problem[BayesianNetwork]:
    return bind(network, given, network.held_out, network.encoder.values)


def trained_again(problem: Problem[BayesianNetwork], seed: np.ndarray) -> Problem[BayesianNetwork]:
    """Start at weights that are trained on this problem's rows, which Laplace's method keeps."""
    if problem.structure.is_linear:  # The fit finds its one mode.
        return problem
    run = Run("fit_laplace", problem, seed, False, None, gradient=True)
    return problem.with_parameters(start=run.cast(trained(run)))


def was_trained_on_likelihood(network: BayesianNetwork) -> bool:
    """False if no loss can have known the censored rows, or the scale of an ordinal output."""
    head, loss = network.head, network.head.outputs[0].loss
    is_off_scale = head.num_levels and not (loss and loss.likelihood == head.name)
    return not (is_off_scale or censored_sides(network.rows.sample).any())


def notes(network: BayesianNetwork) -> tuple[str, ...]:
    note = (
        "Each refit sets out from the network's given weights, and keeps those that are not "
        "uncertain. If they were trained on the held-out rows, elpd may be too high. To rule that "
        "out, train a network without some rows, and check predict(x).score(y) on them."
    )
    return () if network.is_linear else (note,)
