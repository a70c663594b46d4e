"""The table of engines: how each kind of problem is sampled and fitted."""

from collections.abc import Callable
from typing import NamedTuple

from tfbayes.errors import ModelError
from tfbayes.formulas.laplace.fit import marginal_laplace
from tfbayes.formulas.latent.conditional import collapsed
from tfbayes.formulas.shrinkage.chains import sample_shrunk
from tfbayes.inference.approximate.laplace import gaussian_at_mode
from tfbayes.inference.approximate.vi_fit import fit_and_check
from tfbayes.inference.mcmc.gradient_policy import sample_by_gradients
from tfbayes.inference.mcmc.one_block import joints
from tfbayes.inference.mcmc.one_block.collapsed import Collapsed
from tfbayes.inference.stochastic.anchored import sample_anchored
from tfbayes.methods.updates import routes
from tfbayes.models.problem import Kind, Problem
from tfbayes.networks.fits.laplace import network_laplace
from tfbayes.networks.fits.sample import network_sample
from tfbayes.networks.fits.stochastic import network_stochastic, prefers_batches
from tfbayes.networks.fits.vi import network_vi, usual_batch_size
from tfbayes.results.approximation import Approximation
from tfbayes.results.posterior import Posterior
from tfbayes.series import model as series

_STREAM_BATCH = 512


class Engines(NamedTuple):
    """The engines for one kind of problem. Each takes a `Run` and then its method's options.

    Attributes:
        collapse: Gives the problem for the one-block sampler, which `sample` tries first.
        laplace_gradient: Whether the Laplace engine needs a gradient, as `Run` takes it.
        laplace_options: The options of `fit_laplace` that apply.
        update_laplace: Takes a Laplace fit, the `NewRows` to add to it, a seed and `progress`.
        prefers_batches: Whether `sample` takes mini-batches by default.
        batch_size: The default batch size of `fit_vi`. None is all rows.
        takes_temperature: Whether the likelihood may be tempered.
    """

    sample: Callable[..., Posterior] = sample_by_gradients
    sample_in_batches: Callable[..., Posterior] = sample_anchored
    vi: Callable[..., Approximation] = fit_and_check
    laplace: Callable[..., Approximation] = lambda run, kind, _: gaussian_at_mode(run, kind)
    collapse: Callable[[Problem], Collapsed | None] = lambda problem: None
    laplace_gradient: bool | None = None
    laplace_options: tuple[str, ...] = ("jit_compile", "curvature")
    curvatures: tuple[str, ...] = ("auto", "full", "diagonal")
    update_laplace: Callable[..., Approximation] = routes.update
    prefers_batches: Callable[[Problem], bool] = lambda problem: False
    batch_size: Callable[[Problem], int | None] = lambda k: _STREAM_BATCH if k.is_streamed else None
    takes_temperature: Callable[[Problem], bool] = lambda problem: False


ENGINES: dict[Kind, Engines] = {
    "density": Engines(),
    "model": Engines(collapse=joints.collapsed),
    "regression with effects": Engines(
        laplace=lambda run, *_: marginal_laplace(run),
        collapse=collapsed,
        laplace_gradient=False,
        laplace_options=(),
    ),
    "shrunk regression": Engines(sample_shrunk),
    "time series": Engines(collapse=series.collapsed),
    "network": Engines(
        network_sample,
        network_stochastic,
        network_vi,
        network_laplace,
        update_laplace=routes.update_network,
        laplace_gradient=False,
        laplace_options=("jit_compile", "curvature", "curvature_rows"),
        curvatures=("auto", "full", "diagonal", "kronecker"),
        prefers_batches=lambda problem: prefers_batches(problem.structure),
        batch_size=lambda problem: usual_batch_size(problem.structure),
        takes_temperature=lambda problem: not problem.structure.is_linear,
    ),
}


def check_temperature(problem: Problem, wanted: float | None) -> None:
    if wanted not in (None, 1) and not ENGINES[problem.kind].takes_temperature(problem):
        remedy = "Leave it out, or use row_weights."
        raise ModelError(f"temperature is for a nonlinear network. {remedy}")
