"""An earlier fit of a network as its prior: a Gaussian over the flat, unconstrained vector."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Nest
from tfbayes.data.alignment import names_of
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.errors import ModelError
from tfbayes.models.parameters.layout import Layout
from tfbayes.networks.linearised.blocks import in_blocks, transposed
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.reading.inputs import InputReader
from tfbayes.networks.reading.targets import NetworkTargets, Pairing
from tfbayes.networks.weights import Weights
from tfbayes.ops import random
from tfbayes.ops.networks.gauss_newton import matrix_shape, rotate
from tfbayes.results.approximation import Approximation
from tfbayes.results.base import Result, internals
from tfbayes.results.distribution import report_of
from tfbayes.results.encodings import Encodings

tfd = tfp.distributions

_DRAWS_A_WEIGHT, _MOST_DRAWS = 20, 100_000
# Up to so many independent weights, later rows may correlate them.
_MOST_JOINED = 1500


class Origin(NamedTuple):
    """The doubts of the result that is the prior and, if its model is known, how that read rows.

    Attributes:
        fixed: The values of the weights that were not uncertain.
        columns: As for `InputReader`.
        order: As for `Pairing`.
    """

    doubts: tuple[Doubt, ...] = ()
    fixed: tuple | None = None
    encodings: Encodings = Encodings()
    columns: dict[str, list[str]] | None = None
    order: list[int] | None = None

    @classmethod
    def of(cls, prior: Any) -> "Origin":
        if (report := report_of(prior)) is None:
            return cls()
        sentences = (f"In the prior: {each}" for each in report.diagnostics.problems)
        doubts = tuple(map(Doubt, report.diagnostics.codes, sentences))  # type: ignore[arg-type]
        if not (report.problem and report.problem.kind == "network"):
            return cls(doubts)
        network = report.problem.structure
        x, y = network.encoder.x_reader, network.encoder.y_reader
        encodings = Encodings.of(x.reader, *y.readers)
        return cls(doubts, network.constants["fixed"], encodings, x.columns, y.pairing.order)

    def for_x(self, reader: InputReader) -> InputReader:
        earlier = self.columns or {}
        columns = {
            name: earlier[name] if {*earlier.get(name, ())} == {*own} else own
            for name, own in reader.columns.items()
        }
        return replace(reader, columns=columns, reader=self.encodings.for_x(reader.reader))

    def for_pairing(self, pairing: Pairing, y: Any) -> Pairing:
        """The order of the outputs is also that of their noise scales."""
        if self.order is None or self.order == pairing.order or {*self.order} != {*pairing.order}:
            return pairing
        outputs = [pairing.outputs[pairing.order.index(place)] for place in self.order]
        if {*names_of(y)} != {*(names := [each.name for each in outputs])}:
            raise ModelError(
                f"The fit that is the prior had the outputs in the order {names}. Pass y as a "
                "dict by their names."
            )
        return replace(pairing, order=self.order, outputs=outputs)

    def for_y(self, targets: NetworkTargets) -> NetworkTargets:
        readers = [self.encodings.for_y(each, at) for at, each in enumerate(targets.readers)]
        for own, earlier in zip(readers, self.encodings.targets, strict=False):
            if own.classes and earlier.classes and own.classes != earlier.classes:
                raise ModelError(
                    f"y has the classes {own.classes[:8]}, and the fit that is the prior had "
                    f"{earlier.classes[:8]}. Use its labels, or fit all the rows."
                )
        return replace(targets, readers=readers)

    def require_same_fixed(self, fixed: tuple) -> None:
        earlier = fixed if self.fixed is None else self.fixed
        if len(earlier) != len(fixed) or not all(map(np.array_equal, earlier, fixed)):
            raise ModelError(
                "The network's fixed weights have changed since the fit that is its prior, so that "
                "fit no longer describes it. Put them back, or fit all the rows."
            )


def read_prior(prior: Any, weights: Weights, layout: Layout) -> Linearised:
    """The Gaussian of a result, or of an approximation's `distribution`."""
    if isinstance(prior, Result):
        report, fitted = internals(prior)
        _require_same(report.schema.shapes, layout)
        if isinstance(fitted.surrogate, Linearised):
            return replace(fitted.surrogate, errors=None)
        if not isinstance(prior, Approximation):
            return _of_draws(fitted.equal_draws(_MOST_DRAWS), weights, layout)
        prior = prior.distribution
    shapes = prior.event_shape if isinstance(prior, tfd.TransformedDistribution) else None
    if not isinstance(shapes, dict):
        raise ModelError(
            "prior must be an earlier result for this network, or its distribution, not "
            f"{type(prior).__name__}. For a zero-mean normal, pass prior_scale."
        )
    _require_same({name: tuple(shape) for name, shape in shapes.items()}, layout)
    flat = prior.distribution
    if hasattr(flat, "linearised"):
        return replace(flat.linearised, errors=None)
    if not isinstance(flat, tfd.MultivariateNormalLinearOperator):
        raise ModelError(
            "A network's prior must be a Gaussian fit. Fit the earlier rows with fit_laplace, or "
            "with a Gaussian family of fit_vi."
        )
    is_diagonal = isinstance(flat, tfd.MultivariateNormalDiag)
    spread = flat.variance() if is_diagonal else flat.covariance()
    return _in_blocks(flat.mean().numpy().astype(float), spread.numpy().astype(float), weights)


def _require_same(shapes: dict[str, tuple], layout: Layout) -> None:
    own = layout.schema.shapes
    for name in {**own, **shapes}:
        if shapes.get(name) != own.get(name):
            raise ModelError(
                f"Parameter '{name}' is {shapes.get(name, 'absent')} in the prior and "
                f"{own.get(name, 'absent')} in the model. Pass the same network, weights, "
                "likelihood and noise_scale as for the earlier fit."
            )


def _of_draws(draws: dict[str, np.ndarray], weights: Weights, layout: Layout) -> Linearised:
    flat = layout.unconstrain({k: tf.constant(v, layout.dtype) for k, v in draws.items()}).numpy()
    if len(weights.last) < len(weights.places) or len(flat) < _DRAWS_A_WEIGHT * layout.size:
        raise ModelError(
            f"Draws make a network's prior only for its last layer, with {_DRAWS_A_WEIGHT} for "
            "each weight: no Gaussian describes those of hidden layers. Use the result's update, "
            "or take the prior from fit_laplace or fit_vi."
        )
    return _in_blocks(flat.mean(0, dtype=float), np.atleast_2d(np.cov(flat.T)), weights)


def _in_blocks(loc: np.ndarray, spread: np.ndarray, weights: Weights) -> Linearised:
    """`spread` holds the variances, or the whole covariance."""
    size, sds = weights.size, np.sqrt(spread if spread.ndim == 1 else np.diag(spread))
    if spread.ndim == 1 and size > _MOST_JOINED:
        parts = in_blocks(sds, [*map(matrix_shape, weights.shapes.values())])
        return Linearised(loc, [{"sd": each} for each in parts], False, sds[size:])
    covariance = np.diag(spread[:size]) if spread.ndim == 1 else spread[:size, :size]
    upper = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    return Linearised(loc, [{"sd": np.ones((1, size)), "right": upper}], True, sds[size:])


def constants_of(fit: Linearised, dtype: tf.DType) -> Nest:
    """What `log_prob` and `sample` take. `whiten` and `colour` hold each block's bases.

    The scales of a low rank form are set apart as `units`, which leaves its basis symmetric.
    """
    whiten = [{side: k[side] for side in k.keys() - {"sd"}} for k in fit.all_blocks]
    units = np.ones(len(fit.loc))
    if fit.is_low_rank:
        scales, first = whiten[0]["scales"], whiten[0] | {"scales": fit.blocks[0]["sd"]}
        units[: scales.size] = scales[0]
        colour, whiten[0] = [first, *whiten[1:]], first | {"kept": 1 / first["kept"]}
    else:
        colour = [*map(transposed, whiten)]
    if fit.joined and not fit.is_low_rank:
        root = fit.blocks[0]["right"].astype(float)
        whiten[0] = {"right": scipy.linalg.solve_triangular(root, np.eye(len(root))).T}
    log_det = fit.log_det() + np.log(fit.noise_sd).sum()
    constants = {
        "loc": fit.loc,
        "units": units,
        "sds": tuple(block["sd"] for block in fit.all_blocks),
        "whiten": tuple(whiten),
        "colour": tuple(colour),
        "log_scale": np.float64(log_det + len(fit.loc) * math.log(2 * math.pi) / 2),
    }
    return tf.nest.map_structure(lambda part: tf.constant(np.asarray(part, dtype.name)), constants)


def log_prob(flat: tf.Tensor, constants: Nest) -> tf.Tensor:
    sizes = [sd.shape.num_elements() for sd in constants["sds"]]
    steps = tf.split((flat - constants["loc"]) / constants["units"], sizes)
    squares = [
        tf.reduce_sum(tf.square(rotate((tf.reshape(step, (1, 1, *sd.shape)),), bases)[0] / sd))
        for step, sd, bases in zip(steps, constants["sds"], constants["whiten"], strict=True)
    ]
    return -0.5 * tf.add_n(squares) - constants["log_scale"]


def sample(count: int, seed: tf.Tensor, constants: Nest) -> tf.Tensor:
    sds = constants["sds"]
    steps = [
        rotate((sd * random.normal((count, 1, *sd.shape), own, sd.dtype),), bases)[0]
        for sd, bases, own in zip(
            sds, constants["colour"], random.split(seed, len(sds)), strict=True
        )
    ]
    flat = tf.concat([tf.reshape(step, [count, -1]) for step in steps], 1)
    return constants["loc"] + constants["units"] * flat
