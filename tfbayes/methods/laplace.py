"""`fit_laplace`."""

from functools import partial
from typing import Any

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.inference.core.run import Run
from tfbayes.methods.engines import ENGINES
from tfbayes.methods.refitting import refittable
from tfbayes.models.target import as_problem
from tfbayes.networks.fits import folds
from tfbayes.results.approximation import Approximation
from tfbayes.results.base import internals
from tfbayes.results.updates import UPDATERS, NewRows
from tfbayes.runtime.precision import without_tf32
from tfbayes.runtime.replicas import replicas_of


@refittable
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
    its prior and noise are chosen by the evidence. With censored rows, or an ordinal `y` under
    another loss, the weights are first trained on the likelihood.

    A `regression` with groups or smooths has its effects and coefficients integrated out, and its
    scales at the mode of what is left.

    Args:
        target: A `Target`, a `Model`, a TFP distribution or a log density function.
        curvature: "full", "diagonal" or, for a network, "kronecker". "auto" chooses by size.
        curvature_rows: For a network, how many rows its curvature is summed over and scaled up
            from. By default all, if that is cheap or some weights are used by few rows, and
            otherwise at least 1,024, or 256 with outputs by pixel.
        strategy: A `tf.distribute.Strategy`, over whose replicas the rows of a `Model` are split.
    """
    problem = as_problem(target, replicas=(replicas := replicas_of(strategy)))
    engines = ENGINES[problem.kind]
    num_rows = options.optional_count("curvature_rows", curvature_rows)
    settings = {"curvature": curvature, "curvature_rows": num_rows, "jit_compile": jit_compile}
    # jit_compile=False is no request of an engine that compiles nothing.
    given = [name for name, value in settings.items() if value not in (None, "auto", False)]
    if unused := [name for name in given if name not in engines.laplace_options]:
        raise ModelError(
            f"{unused[0]} does not apply to a {problem.kind}, whose Laplace fit takes "
            f"{' and '.join(engines.laplace_options) or 'no such options'}. Leave it out."
        )
    options.choice("curvature", curvature, engines.curvatures)
    if problem.kind == "network" and not folds.was_trained_on_likelihood(problem.structure):
        problem = folds.trained_again(problem, seed)
    jit_compile = jit_compile if engines.laplace_options else False
    if problem.kind == "network":
        # A nonlinear one only probes the density, and XLA is slow to compile correlated noise.
        family = problem.structure.head.family
        if not problem.structure.is_linear or (family and family.is_joint):
            jit_compile = jit_compile or False
    split = "rows" if replicas.count > 1 and problem.is_separable else "chains"
    open_run = partial(Run, "fit_laplace", problem, seed, progress, jit_compile, streams=True)
    run = open_run(gradient=engines.laplace_gradient, replicas=replicas, split=split)
    return run.execute(lambda: engines.laplace(run, curvature, num_rows), settings)


def _update(result: Approximation, new: NewRows, seed: Any, progress: bool | None) -> Approximation:
    problem = internals(result)[0].problem
    assert problem
    return ENGINES[problem.kind].update_laplace(result, new, seed, progress)


UPDATERS["fit_laplace"] = _update
