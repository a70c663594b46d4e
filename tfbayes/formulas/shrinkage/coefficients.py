"""`ShrunkCoefficients`: an intercept and coefficients, of which some have a horseshoe prior."""

import math

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfbayes.annotations import Distribution, Nest, Values
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates import blocks
from tfbayes.formulas.coordinates.shrunk import Shrunk
from tfbayes.formulas.parameters import priors
from tfbayes.formulas.parameters.component import Component, Estimates, Positive
from tfbayes.formulas.parameters.fixed import Coefficients
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.shrinkage.horseshoe import Horseshoe
from tfbayes.formulas.terms.term import Role
from tfbayes.ops import random
from tfbayes.ops.mcmc.horseshoe import variances

tfd = tfp.distributions

# The slab is a Student of these degrees of freedom and this scale.
_SLAB_DF, _SLAB_SCALE = 4.0, 2.0
# The pilot fit leaves the shrunk columns out if there are more, or over one for two rows.
_MOST_IN_PILOT = 300
_SCALES = "local_scale", "global_scale", "slab_variance"


class ShrunkCoefficients(Coefficients):
    """The entries at `places` have sds of `sizes` times the horseshoe's.

    Attributes:
        scales: The local scales, the global scale and the slab's variance.
    """

    def __init__(
        self, *arguments: Nest, places: np.ndarray, sizes: np.ndarray, scales: list[Positive]
    ) -> None:
        super().__init__(*arguments)
        self.places, self.sizes, self.scales = places, sizes, scales
        self._is_default[places] = 0

    @property
    def components(self) -> list[Component]:
        return [*self.scales, self]

    @property
    def is_normal(self) -> bool:
        return False

    @property
    def is_otherwise_normal(self) -> bool:
        return super().is_normal

    def in_pilot(self, num_rows: int) -> np.ndarray:
        every = super().in_pilot(num_rows)
        are_few = len(every) <= min(num_rows / 2, _MOST_IN_PILOT)
        return every if are_few else np.setdiff1d(every, self.places)

    def independent_normals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A centre for the columns, and means and sds, at which all entries are independent."""
        (means, sds), centre = map(np.array, self._default), self.centre
        for places, prior in self._given:
            means[places], sds[places] = prior.mean(), prior.stddev()
            centre = 0 * centre if self.names[0] and 0 in places else centre
        means[self.places], sds[self.places] = 0, self.sizes
        return centre, means, sds

    def _sds(self, values: Values) -> tf.Tensor:
        return self.sizes * tf.sqrt(variances(*(values[each.name] for each in self.scales)))

    @property
    def _among_coefficients(self) -> np.ndarray:
        return self.places - bool(self.names[0])

    def log_prior(self, values: Values) -> tf.Tensor:
        own, sds = tf.gather(values[self.name], self._among_coefficients), self._sds(values)
        terms = 0.5 * tf.square(own / sds) + tf.math.log(sds * math.sqrt(2 * math.pi))
        return super().log_prior(values) - tf.reduce_sum(terms)

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        (first, second), sign = random.split(seed), self._is_default[:1].sum()
        values = self._shifted(super().sample_prior(count, first, earlier), sign)
        own = self._sds(earlier) * random.normal([count, len(self.places)], second, tf.float64)
        values[self.name] = blocks.with_entries(values[self.name], self._among_coefficients, own)
        return self._shifted(values, -sign)

    def describe(self) -> dict[str, str]:
        shrunk = {self._labels[place] for place in self.places}
        others = {label: text for label, text in super().describe().items() if label not in shrunk}
        scales = ", ".join(each.name for each in self.scales)
        return others | {self.name: f"RegularisedHorseshoe({scales})"}

    def block(self, estimates: Estimates) -> Shrunk:
        own, shrunk = estimates[self.name], self.places
        origin, sds = np.array(own["mean"]), np.linalg.norm(own["root"], axis=1)
        # What the rows say of each coefficient is the pilot's posterior over its prior.
        precision = np.divide(1, sds**2, out=0 * sds, where=sds > 0)[shrunk]
        pull = precision * origin[shrunk]
        precision = np.maximum(precision - np.asarray(self._default[1])[shrunk] ** -2, 0)
        origin[shrunk], sds[shrunk], centre = 0, 1, self.centre
        for places, bijector in self.bounds:
            sds[places], origin[places] = 1, priors.inside(bijector, origin[places])
            centre = 0 * centre if self.names[0] and 0 in places else centre
        scales = [each.name for each in self.scales]
        arguments = centre, shrunk, self.sizes, scales, precision, pull
        return Shrunk(self.names, origin, sds, self.bounds, *arguments)


class GlobalScale(Positive):
    """A scale whose prior is on its ratio to the noise's, if `noise` names that, in this `unit`."""

    def __init__(self, name: str, prior: Distribution, noise: str | None, unit: float) -> None:
        super().__init__(name, prior, False)
        self._noise, self._unit = noise, unit

    def _factor(self, values: Values) -> Nest:
        return values[self._noise] / self._unit if self._noise else np.float64(1)

    def log_density(self, values: Values) -> tf.Tensor:
        factor = self._factor(values)
        return super().log_density({self.name: values[self.name] / factor}) - tf.math.log(factor)

    def sample_prior(self, count: int, seed: tf.Tensor, earlier: Values) -> Values:
        drawn = super().sample_prior(count, seed, earlier)[self.name]
        return {self.name: drawn * self._factor(earlier)}

    def describe(self) -> dict[str, str]:
        times = f" times {self._noise} / {self._unit:.3g}" if self._noise else ""
        return {self.name: super().describe()[self.name] + times}


def horseshoe_scales(
    asked: Horseshoe, role: Role, labels: list[str], rows: float, of: Priors
) -> list[Positive]:
    """The local and global scales and the slab's variance. None is judged as a default is."""
    expected = asked.expected or min(len(labels), rows) / 10
    if expected >= len(labels):
        raise ModelError(
            f"The horseshoe expects {expected:g} coefficients far from 0, but it has only "
            f"{len(labels)} to shrink. Give a smaller number, or keep the default prior."
        )
    noise, size = (role.noise, 1.0) if isinstance(role.noise, str) else (None, role.noise)
    typical = np.float64(expected / (len(labels) - expected) * size / np.sqrt(rows))
    local, overall, slab = (f"{role.prefix}coefficients_{each}" for each in _SCALES)
    given = of.given(f"{role.prior_prefix}coefficients_global_scale", may_be_fixed=True)
    usual = given or of.default(overall, tfd.HalfCauchy(0 * typical, typical))
    student = tfd.InverseGamma(np.float64(_SLAB_DF / 2), _SLAB_DF * _SLAB_SCALE**2 / 2)
    of_slab = of.given(f"{role.prior_prefix}coefficients_slab_variance") or of.default(
        slab, student
    )
    half_cauchy = tfd.HalfCauchy(np.float64(0), 1)
    return [
        Positive(local, half_cauchy, False, labels).guessed(np.ones(len(labels))),
        GlobalScale(overall, usual, None if given else noise, role.unit).guessed(typical),
        Positive(slab, of_slab, False).guessed(_SLAB_SCALE**2),
    ]
