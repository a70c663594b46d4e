"""`fit_vi`."""

import math
import os
from typing import Any

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.inference.approximate.descent import VARIATIONAL_FAMILIES, VIOptions
from tfbayes.inference.approximate.vi_fit import check_size
from tfbayes.inference.approximate.vi_step import describe_optimizer
from tfbayes.inference.core.run import Run
from tfbayes.methods.engines import ENGINES, check_temperature
from tfbayes.methods.refitting import refittable
from tfbayes.models.problem import Problem
from tfbayes.models.target import as_problem
from tfbayes.ops.keras_backend import keras_for
from tfbayes.results.approximation import Approximation
from tfbayes.runtime.callbacks import OF_VI, Callbacks
from tfbayes.runtime.precision import without_tf32
from tfbayes.runtime.replicas import replicas_of
from tfbayes.storage.load import open_checkpoint

_MAX_AUTOMATIC_FULL_RANK = 100


@refittable
@without_tf32
def fit_vi(
    target: Any,
    family: str = "auto",
    *,
    optimizer: Any = None,
    num_steps: int | None = None,
    num_epochs: float | None = None,
    num_draws: int | None = None,
    init_scale: float | None = None,
    batch_size: int | None = None,
    temperature: float | None = None,
    seed: Any = None,
    progress: bool | None = None,
    jit_compile: bool | None = None,
    callbacks: Any = None,
    checkpoint: str | os.PathLike | None = None,
    strategy: Any = None,
) -> Approximation:
    """Variational inference: fit a family to the unconstrained values by KL(q || p).

    The result averages the parameters over the last steps, and is checked by importance weights,
    which also give its log evidence.

    Args:
        target: A `Target`, a `Model`, a TFP distribution or a log density function.
        family: "mean_field", "full_rank", "mixture" (four Gaussians) or "flow". "auto" is full
            rank up to 100 parameters, and mean field past that.
        optimizer: A Keras optimiser, which is copied. It moves means and log sds, in the
            unconstrained units if `init_scale` is given, else in the starting sds.
            By default Adam, at a falling rate.
        num_steps: None goes on until the loss stops falling, up to about 100,000 steps.
        num_epochs: Passes over the rows, in place of `num_steps`. A large network takes 6.
        num_draws: Draws a step. By default 16.
        init_scale: Start at `init` with this sd. None starts at the mode, with its curvature.
        batch_size: Rows a step, for a `Model`. The likelihood is weighted to stand for all rows.
            By default all rows, but 128 for a network and 512 for a streamed dataset.
        temperature: For a nonlinear network: each row counts for 1 / `temperature`. By default 1,
            which is the posterior.
        callbacks: Keras callbacks that watch the run, such as `TensorBoard` or `CSVLogger`.
        checkpoint: A folder to save to, and to go on from.
        strategy: A `tf.distribute.Strategy`, over whose replicas the batch, or else the draws, are
            split. Their parameters are averaged every 50 steps. Workers share a dataset's files.
    """
    keras, replicas = keras_for("fit_vi"), replicas_of(strategy)
    problem = as_problem(target, replicas=replicas)
    if options.choice("family", family, ("auto", *VARIATIONAL_FAMILIES)) == "auto":
        family = "full_rank" if problem.layout.size <= _MAX_AUTOMATIC_FULL_RANK else "mean_field"
    if optimizer is not None and not isinstance(optimizer, keras.optimizers.Optimizer):
        wanted = "a Keras 3 optimiser, such as keras.optimizers.Adam(0.01)"
        raise ModelError(f"optimizer must be {wanted}, not {optimizer!r}.")
    is_default = options.optional_count("batch_size", batch_size) is None
    batch_size = _batch_size(problem, batch_size)
    if options.positive_number("num_epochs", num_epochs):
        num_steps = _steps_in(problem, num_epochs, batch_size, num_steps)
    chosen = VIOptions(
        family,
        optimizer,
        options.optional_count("num_steps", num_steps),
        options.optional_count("num_draws", num_draws),
        options.positive_number("init_scale", init_scale),
        batch_size,
        options.positive_number("temperature", temperature),
    )
    check_temperature(problem, chosen.temperature)
    saved = open_checkpoint(checkpoint, problem, replicas)
    run: Run = Run(
        "fit_vi", saved, seed, progress, jit_compile, gradient=True, split="auto", streams=True
    )
    run.runner.callbacks = Callbacks(callbacks, OF_VI)
    check_size(run, chosen)
    settings = {**vars(chosen), "optimizer": optimizer and describe_optimizer(optimizer)}
    if is_default and problem.kind == "network":  # A checkpoint holds it as it was given.
        settings["batch_size"] = None
    return run.execute(lambda: ENGINES[problem.kind].vi(run, chosen), settings)


def _batch_size(problem: Problem, wanted: int | None) -> int | None:
    if (wanted := wanted or ENGINES[problem.kind].batch_size(problem)) is None:
        return None
    if problem.observations is None:
        raise ModelError(
            "batch_size needs a likelihood by rows, and a Target has none. Describe the problem "
            "with Model, or leave batch_size out."
        )
    return min(wanted, problem.num_rows)


def _steps_in(problem: Problem, epochs: Any, batch_size: int | None, num_steps: Any) -> int:
    if num_steps is not None or problem.observations is None:
        fault = "num_epochs stands in for num_steps, and needs the rows of a Model."
        raise ModelError(f"{fault} Give only one.")
    return math.ceil(epochs * problem.num_rows / (batch_size or problem.num_rows))
