"""`ensemble`."""

from dataclasses import replace
from typing import Any

from tfbayes.data.rows.rows import Given
from tfbayes.errors import ModelError
from tfbayes.inference.core.run import Run
from tfbayes.networks.fits.ensemble import as_draws, differ_in_state
from tfbayes.networks.model import open_both
from tfbayes.networks.network import NetworkChoices
from tfbayes.networks.problem import network_problem
from tfbayes.networks.weights import require_keras, weight_values
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.precision import without_tf32


@without_tf32
def ensemble(
    networks: Any,
    x: Any,
    y: Any = None,
    *,
    likelihood: Any = "auto",
    noise_scale: Any = None,
    row_weights: Any = None,
    validation: Any = None,
    num_rows: int | None = None,
) -> Posterior:
    """Trained Keras networks of one shape, as a `Posterior` with one equal draw for each.

    The other arguments are those of `neural_network`. A member's noise scale is by default the root
    mean square of its errors on `x`. To `load` the result, pass the `neural_network` of the first
    member, with `weights` as in `info["weights"]`.
    """
    if not isinstance(networks, list | tuple) or len(networks) < 2:
        raise ModelError("networks must be a list of at least two trained Keras models.")
    for network in networks:
        require_keras(network, "ensemble")
    members = list(networks)
    weights = "all_and_state" if differ_in_state(members) else "all"
    rows = open_both(members[0], Given(x, y, row_weights), validation, num_rows)
    choices = NetworkChoices(likelihood, weights, None, noise_scale)
    problem = network_problem(members[0], *rows, choices, weight_values(members[0]))
    problem = replace(problem, refusal=None)  # No weight moves, so all constraints are kept.
    run = Run("ensemble", problem, 0, False, False, streams=True)
    return run.execute(lambda: as_draws(run, members))
