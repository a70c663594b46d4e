"""`fit_laplace`."""

from functools import partial
from typing import Any

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.formulas.laplace.fit import marginal_laplace
from tfbayes.formulas.problem import RegressionProblem
from tfbayes.inference.approximate.laplace import gaussian_at_mode
from tfbayes.inference.core.run import Run
from tfbayes.inference.core.splitting import can_split
from tfbayes.models.target import as_problem
from tfbayes.networks.fits.laplace import network_laplace
from tfbayes.networks.problem import NetworkProblem
from tfbayes.results.approximation import Approximation
from tfbayes.runtime.precision import without_tf32
from tfbayes.runtime.replicas import replicas_of


@without_tf32
def fit_laplace(
    target: Any,
    *,
    curvature: str = "auto",
    curvature_rows: int | None = None,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
    strategy: Any = None,
) -> Approximation:
    """A Gaussian at the mode of the unconstrained density, with the curvature there.

    Without a gradient it uses finite differences. A saddle or a flat direction raises
    `InferenceError`. The log evidence is Laplace's formula, and its `standard_error` is how far
    that lies from an importance-sampling estimate, that estimate's own error included.

    A network is instead linearised around its present weights, with Gauss-Newton curvature, and
    its prior and noise are chosen by the evidence. A `regression` with groups or smooths has its
    effects and coefficients integrated out, and its scales at the mode of what is left.

    Args:
        target: A `Target`, a `Model`, a TFP distribution or a log density function.
        curvature: "full", "diagonal" or, for a network, "kronecker". "auto" chooses by size.
        curvature_rows: For a network, how many rows its curvature is summed over and scaled up
            from. By default all, if that is cheap or some weights are used by few rows, and
            otherwise at least 1,024.
        strategy: A `tf.distribute.Strategy`, over whose replicas the rows of a `Model` are split.
    """
    problem = as_problem(target, replicas=(replicas := replicas_of(strategy)))
    split = "rows" if replicas.count > 1 and can_split(problem) else "chains"
    begin: Any = partial(
        Run, "fit_laplace", problem, seed, progress, replicas=replicas, split=split, streams=True
    )
    num_rows = options.optional_count("curvature_rows", curvature_rows)
    settings = {"curvature": curvature, "curvature_rows": num_rows}
    kinds = ("auto", "full", "diagonal")
    if isinstance(problem, NetworkProblem):
        options.choice("curvature", curvature, (*kinds, "kronecker"))
        on_network = begin(jit_compile)
        return on_network.execute(
            lambda: network_laplace(on_network, curvature, num_rows), settings
        )
    if num_rows:
        raise ModelError("curvature_rows is for a model from neural_network. Leave it out.")
    options.choice("curvature", curvature, kinds)
    if isinstance(problem, RegressionProblem) and problem.has_effects:
        with_effects = begin(False)
        return with_effects.execute(lambda: marginal_laplace(with_effects))
    run = begin(jit_compile, gradient=None)
    return run.execute(lambda: gaussian_at_mode(run, curvature), settings)
