"""The law of weights and bounds: a weight of 3 is three rows, and a censored row is its tail."""

import numpy as np
import pytest
import scipy.stats as st
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.special import expit, softmax

import tfbayes as tb
from tests import seed_shift
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.likelihoods.likelihood import observed_log_prob
from tfbayes.models.target import as_problem

tfb, tfd = tfp.bijectors, tfp.distributions
LEVELS = np.array([0.5, 0.2, 1e-3, 1e-8, 1e-17, 1e-30])
CUTS = np.array([-69.0, -18, -1, 1, 18, 69])


class Listed:
    """A distribution on 0, 1, ..., whose tails are sums of its probabilities."""

    def __init__(self, pmf):
        self.pmf = np.asarray(pmf)

    def cdf(self, y):
        return (np.arange(len(self.pmf)) <= y[:, None]) @ self.pmf

    def sf(self, y):
        return (np.arange(len(self.pmf)) > y[:, None]) @ self.pmf


def with_zeros(counts, share, is_hurdle=False):
    pmf = counts.pmf(np.arange(400))
    pmf = np.r_[0, pmf[1:] / counts.sf(0)] if is_hurdle else pmf
    return Listed(share * (np.arange(400) == 0) + (1 - share) * pmf)


class WithEnds:
    """A continuous distribution, with shares at 0 and at 1."""

    def __init__(self, others, zeros, ones=0):
        self.others, self.zeros, self.ones = others, zeros, ones
        self.dist, self.support = others.dist, others.support
        self.isf, self.ppf = others.isf, others.ppf

    def cdf(self, y):
        return self.zeros + (1 - self.zeros - self.ones) * self.others.cdf(y)

    def sf(self, y):
        return self.ones + (1 - self.zeros - self.ones) * self.others.sf(y)


class LogitOfBeta(st.rv_continuous):
    """With equal shapes."""

    def _cdf(self, z, shape):
        lower = st.beta.cdf(expit(-np.abs(z)), shape, shape)
        return np.where(z < 0, lower, 1 - lower)

    def _sf(self, z, shape):
        return self._cdf(-z, shape)

    def _ppf(self, level, shape):
        return np.log(2 * level).clip(-30) / shape

    def _isf(self, level, shape):
        return -self._ppf(level, shape)


def beta(eta, shape):
    return st.beta(shape * expit(eta), shape * expit(-eta))


def beta_binomial(eta, shape):
    return Listed(st.betabinom.pmf(np.arange(301), 300, *beta(eta, shape).args))


def ordinal(eta):
    edges = np.r_[-np.inf, CUTS, np.inf] - eta
    return Listed(np.where(edges[1:] < 0, np.diff(expit(edges)), -np.diff(expit(-edges))))


def negative_binomial(eta, shape):
    return st.nbinom(shape, shape / (shape + np.exp(eta)))


# For each family: SciPy's distribution, and values of the predictor and of its own parameters.
IN_SCIPY = {
    "gaussian": (st.norm, [0.5, 2]),
    "student": (lambda eta, scale, df: st.t(df, eta, scale), [0.5, 2, 7]),
    "lognormal": (lambda eta, scale: st.lognorm(scale, scale=np.exp(eta)), [0.5, 0.75]),
    "heteroscedastic": (lambda eta: st.norm(eta, np.logaddexp(0, -eta) + 1e-6), [0.5]),
    "gamma": (lambda eta, shape: st.gamma(shape, scale=np.exp(eta) / shape), [0.5, 2]),
    "weibull": (lambda eta, shape: st.weibull_min(shape, scale=np.exp(eta)), [0.5, 1.5]),
    "cox": (lambda eta: st.weibull_min(1.5, scale=np.exp(-eta / 1.5)), [0.5]),
    "beta": (beta, [-1, 40]),
    "bernoulli": (lambda eta: Listed(expit([-eta, eta])), [-69]),
    "binomial": (lambda eta: st.binom(300, expit(eta)), [0.5]),
    "poisson": (lambda eta: st.poisson(np.exp(eta)), [4.5]),
    "negative_binomial": (negative_binomial, [1, 2]),
    "zero_inflated_poisson": (lambda eta, p: with_zeros(st.poisson(np.exp(eta)), p), [1, 0.25]),
    "zero_inflated_negative_binomial": (
        lambda eta, shape, p: with_zeros(negative_binomial(eta, shape), p),
        [1, 2, 0.25],
    ),
    "hurdle_poisson": (lambda eta, p: with_zeros(st.poisson(np.exp(eta)), p, True), [1, 0.25]),
    "hurdle_negative_binomial": (
        lambda eta, shape, p: with_zeros(negative_binomial(eta, shape), p, True),
        [1, 2, 0.25],
    ),
    "hurdle_gamma": (
        lambda eta, shape, p: WithEnds(st.gamma(shape, 0, np.exp(eta) / shape), p),
        [0.5, 2, 0.25],
    ),
    "hurdle_lognormal": (
        lambda eta, scale, p: WithEnds(st.lognorm(scale, 0, np.exp(eta)), p),
        [0.5, 0.75, 0.25],
    ),
    "zero_one_inflated_beta": (
        lambda eta, shape, p, q: WithEnds(beta(eta, shape), p * (1 - q), p * q),
        [-1, 40, 0.25, 0.375],
    ),
    "beta_binomial": (beta_binomial, [0.5, 60]),
    "quantile": (lambda eta: LogitOfBeta(name="quantile")(0.05, eta, 0.2), [0.5]),
    "ordinal": (ordinal, [0.5]),
    "categorical": (lambda eta: Listed(softmax([-eta, eta, -eta])), [34]),
}


def mixture(loc):
    return tfd.MixtureSameFamily(
        tfd.Categorical(logits=tf.zeros(2, loc.dtype)), tfd.Normal(tf.stack([loc, loc]), 1)
    )


OTHERS = {
    "Logistic": (tfd.Logistic, st.logistic, [0.5, 2]),
    "Laplace": (tfd.Laplace, st.laplace, [0.5, 2]),
    "Cauchy": (tfd.Cauchy, st.cauchy, [0.5, 2]),
    "HalfCauchy": (lambda s: tfd.HalfCauchy(0, s), lambda s: st.halfcauchy(0, s), [2]),
    "HalfNormal": (tfd.HalfNormal, lambda s: st.halfnorm(0, s), [2]),
    "Exponential": (tfd.Exponential, lambda rate: st.expon(0, 1 / rate), [2]),
    "Gamma": (
        lambda a, r: tfd.Gamma(a, log_rate=r),
        lambda a, r: st.gamma(a, 0, np.exp(-r)),
        [0.125, 1],
    ),
    "Chi2": (tfd.Chi2, st.chi2, [3000]),
    "Chi": (tfd.Chi, st.chi, [5]),
    "InverseGamma": (tfd.InverseGamma, lambda a, s: st.invgamma(a, 0, s), [3, 2]),
    "InverseGaussian": (tfd.InverseGaussian, lambda m, s: st.invgauss(m / s, 0, s), [1.5, 2]),
    "LogLogistic": (tfd.LogLogistic, lambda m, s: st.burr12(1 / s, 1, 0, np.exp(m)), [0.5, 0.25]),
    "Gumbel": (tfd.Gumbel, st.gumbel_r, [0.5, 2]),
    "Pareto": (lambda a: tfd.Pareto(a, 2), lambda a: st.pareto(a, 0, 2), [3]),
    "GeneralizedPareto": (
        lambda s, c: tfd.GeneralizedPareto(0, s, c),
        lambda s, c: st.genpareto(c, 0, s),
        [2, 0.25],
    ),
    "GeneralizedExtremeValue": (
        tfd.GeneralizedExtremeValue,
        lambda m, s, c: st.genextreme(-c, m, s),
        [0.5, 2, 0.125],
    ),
    "TruncatedNormal": (
        lambda m, s: tfd.TruncatedNormal(m, s, 1, np.inf),
        lambda m, s: st.truncnorm((1 - m) / s, np.inf, m, s),
        [-23, 2],
    ),
    "Geometric": (lambda p: tfd.Geometric(probs=p), lambda p: st.geom(p, -1), [0.25]),
    "mixture": (mixture, st.norm, [0.5]),
    "reflected": (
        lambda r: tfb.Scale(tf.constant(-1, r.dtype))(tfd.Exponential(r)),
        lambda r: st.weibull_max(1, 0, 1 / r),
        [2],
    ),
}


# A joint family has no tails. Its weights are tested with the networks.
OF_ONE_VALUE = [name for name, each in FAMILIES.items() if not each.is_joint]


def of_family(name):
    """The family's distribution, from its predictor and its own parameters by position."""
    family = FAMILIES[name]

    def make(eta, *own):
        given = {"trials": 300, "cutpoints": CUTS, "scale": 2, "baseline": [1.5] * 3}
        needs = {family.needs: tf.constant(given[family.needs], eta.dtype)} if family.needs else {}
        if family.outputs_per_value != 1:
            eta = tf.stack([eta, -eta] if family.outputs_per_value else [-eta, eta, -eta])
        return family.distribution(eta, **dict(zip(family.parameters, own, strict=True)), **needs)

    return make


def bounds(exact, side, dtype):
    """Bounds down to a tail of 1e-30, and the largest `y` in the lower tail of each."""
    if isinstance(exact, Listed) or hasattr(exact.dist, "pmf"):
        y = np.arange(len(exact.pmf) if isinstance(exact, Listed) else 400.0)
        edge = y - (side == "below")
    else:
        y = exact.isf(LEVELS) if side == "above" else exact.ppf(LEVELS)
        y, ends = y.astype(dtype).astype(float), [each for each in exact.support() if each]
        # Floats are too coarse near any end of the support but 0.
        edge = y = y[np.isfinite(y) & (np.abs(y[:, None] - ends) > 1e-3).all(1)]
    kept = (exact.sf if side == "above" else exact.cdf)(edge) > 1e-31
    return y[kept], edge[kept]


def check_tails(make, in_scipy, values, dtype):
    values, tolerance = np.array(values, float), 1e-6 if dtype == "float64" else 1e-4
    for side in ("above", "below"):
        y, edge = bounds(in_scipy(*values), side, dtype)

        def exact(at, edge=edge, side=side):
            return np.log(getattr(in_scipy(*at), "sf" if side == "above" else "cdf")(edge))

        point, weights = tf.constant(values, dtype), 1 / (1 - exact(values))
        with tf.GradientTape() as tape:
            tape.watch(point)
            distribution = make(*tf.unstack(point))
            shape = (len(y), *distribution.batch_shape)
            rows = {"y": tf.constant(y, dtype), side: tf.ones(len(y), tf.bool)}
            terms = observed_log_prob(tfd.BatchBroadcast(distribution, to_shape=shape), rows, False)
            total = tf.reduce_sum(terms * weights)
        np.testing.assert_allclose(terms, exact(values), tolerance, tolerance)
        steps = 1e-5 * np.eye(len(values))
        slopes = [weights @ (exact(values + k) - exact(values - k)) / 2e-5 for k in steps]
        np.testing.assert_allclose(tape.gradient(total, point), slopes, 10 * tolerance, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", OF_ONE_VALUE)
def test_a_censored_row_is_the_familys_tail(name, dtype):
    check_tails(of_family(name), *IN_SCIPY[name], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", OTHERS)
def test_a_censored_row_is_the_distributions_tail(name, dtype):
    check_tails(*OTHERS[name], dtype)


def test_one_less_the_cdf_breaks_the_law():
    class Plain(tfd.Distribution):
        def __init__(self, rate):
            self.inner = tfd.Gamma(2, rate)
            super().__init__(rate.dtype, tfd.NOT_REPARAMETERIZED, False, True, parameters={})

        def _batch_shape(self):
            return tf.TensorShape(())

        _event_shape = _batch_shape

        def _log_prob(self, y):
            return self.inner.log_prob(y)

        def _cdf(self, y):
            return self.inner.cdf(y)

    with pytest.raises(AssertionError):
        check_tails(Plain, lambda rate: st.gamma(2, 0, 1 / rate), [2], "float64")


@pytest.mark.parametrize("name", OF_ONE_VALUE)
def test_a_weight_of_three_is_three_rows(name):
    values = np.array(IN_SCIPY[name][1], float)
    y = (
        of_family(name)(*tf.unstack(values))
        .sample(6, seed=(1, 2 + seed_shift.shift))
        .numpy()
        .ravel()
    )
    weights = np.array([3, 1, 0, 2, 3, 1])
    sides = np.array([0, 1, 0, -1, -1, 1]) * (y > 0) * (FAMILIES[name].classes is None)

    def log_likelihood(rows, **options):
        prior, make = tfd.Normal(values, 1e-3), of_family(name)
        options["censored"] = sides[rows]
        model = tb.Model(prior, lambda p, x: make(*tf.unstack(p)), None, y[rows], **options)
        problem = as_problem(model)
        return np.sum(problem.observed.likelihood.log_prob({"x": values}, problem.data))

    weighted = log_likelihood(np.arange(6), row_weights=weights)
    assert np.isfinite(weighted)
    assert weighted == pytest.approx(log_likelihood(np.arange(6).repeat(weights)), rel=1e-9)
