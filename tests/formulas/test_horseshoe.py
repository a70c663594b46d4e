"""The horseshoe against importance sampling from its prior, which is written out here in NumPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests import seed_shift
from tfbayes.models.target import problem_of
from tfbayes.ops import wide_regression
from tfbayes.ops.random import Noise

tfd = tfp.distributions

NAMES = ["intercept", "coefficients", "coefficients_global_scale", "coefficients_slab_variance"]


def small(family, rows, columns):
    """The first two columns are nearly twins."""
    rng = np.random.default_rng([seed_shift.shift, rows])
    x = rng.normal(size=(rows, columns))
    x[:, 1] = x[:, 0] + 0.2 * x[:, 1]
    y = 2 * x[:, 0] + rng.normal(size=rows)
    y = {"gaussian": 5 + y, "bernoulli": y > np.median(y), "binomial": np.digitize(y, [-1, 1])}
    return pd.DataFrame(x * 10.0 ** (np.arange(columns) % 3) + 3).add_prefix("x"), y[family] * 1.0


def model_of(family, x, y, **priors):
    options = {"trials": 2} if family == "binomial" else {}
    priors = {"coefficients": tb.horseshoe(2), **priors}
    return tb.regression("y ~ .", x.assign(y=y), family=family, priors=priors, **options)


def weighted_prior_draws(family, x, y, count=1_000_000, expected=2):
    rng, (rows, size), is_normal = np.random.default_rng(0), x.shape, family == "gaussian"
    unit, shares = y.std() if is_normal else 1, y.mean() / (1 + (family == "binomial"))
    noise = rng.exponential(unit, count) if is_normal else 2
    overall = np.abs(rng.standard_cauchy(count)) * expected / (size - expected) / rows**0.5
    overall, slab = overall * noise / unit, 8 / rng.gamma(2, size=count)
    squares = (rng.standard_cauchy((count, size)) * overall[:, None]) ** 2
    sds = unit / x.std(ddof=0).to_numpy() * np.sqrt(squares / (1 + squares / slab[:, None]))
    slopes = sds * rng.normal(size=sds.shape)
    level, width = (y.mean(), 10 * unit) if is_normal else (scipy.special.logit(shares), 5)
    height = level + width / 8 * (scores := rng.normal(size=count))  # Narrower than its prior.
    eta = height[:, None] + slopes @ (x - x.mean()).to_numpy().T
    if is_normal:
        terms = -0.5 * ((y - eta) / noise[:, None]) ** 2 - np.log(noise)[:, None]
    else:
        terms = y * eta - (1 + (family == "binomial")) * np.logaddexp(0, eta)
    weights = scipy.special.softmax(terms.sum(1) + 0.5 * scores**2 * (1 - 1 / 64))
    return watched(slopes * x.std().to_numpy() / unit, overall, slab), weights


def watched(slopes, overall, slab):
    """Bounded, so that their errors are known. The first two show whether the twins swap."""
    return np.c_[np.tanh(slopes[:, :3]), np.abs(np.tanh(slopes[:, :3])), np.log([overall, slab]).T]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [("gaussian", 6, 9), ("gaussian", 8, 4), ("bernoulli", 8, 12), ("binomial", 10, 4)]
)
def test_the_gibbs_sampler_has_the_posterior(case):
    x, y = small(*case)
    fit = tb.sample(model_of(case[0], x, y), seed=0)
    assert fit.diagnostics.ok and fit.info["method"] == "gibbs" and fit.info["ess"] > 1000
    slopes, *scales = (fit.draws[k].reshape(-1, *fit.draws[k].shape[2:]) for k in NAMES[1:])
    unit = y.std() if case[0] == "gaussian" else 1
    found = watched(slopes * x.std().to_numpy() / unit, *scales)

    def scores(draws, weights):
        variance = np.square(weights) @ np.square(draws - weights @ draws)
        return np.abs(found.mean(0) - weights @ draws) / np.sqrt(
            variance + found.var(0) / fit.info["ess"]
        )

    assert scores(*weighted_prior_draws(case[0], x, y)).max() < 4.5
    assert scores(*weighted_prior_draws(case[0], x, y, 200_000, expected=0.5)).max() > 4.5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")
def test_gradients_find_the_same_with_a_coefficient_left_unshrunk():
    own = {"coefficients[x2]": tfd.Normal(0.01, 0.002), "intercept": tfd.Normal(3, 1)}
    model = model_of("gaussian", *small("gaussian", 40, 5), **own)
    first, second = (
        tb.sample(model, method=k, seed=0, target_ess=1000).summary([*NAMES[:2], "noise_scale"])
        for k in ("auto", "delayed")
    )
    errors = np.hypot(first["mcse_mean"], second["mcse_mean"])
    assert np.all(np.abs(first["mean"] - second["mean"]) < 5 * errors)
    assert first.loc["coefficients[x2]", "mean"] > 2 * first.loc["coefficients[x2]", "sd"]


@pytest.mark.slow
def test_a_few_columns_are_found_among_more_than_there_are_rows():
    x = pd.DataFrame((rng := np.random.default_rng(seed_shift.shift)).normal(size=(40, 120)))
    truth = np.r_[3, -3, 3, np.zeros(117)]
    model = model_of("gaussian", x.add_prefix("x"), x @ truth + rng.normal(size=40))
    fit = tb.sample(model, seed=0, target_ess=400 * 2)
    assert fit.diagnostics.ok and np.sum(np.square(fit.mean()["coefficients"] - truth)) < 1
    assert np.sum(np.square(np.linalg.pinv(x) @ (x @ truth) - truth)) > 10


@pytest.mark.parametrize("columns", [4, 30])
def test_the_coordinates_are_a_bijection_and_the_prior_has_its_density(columns):
    x, y = small("gaussian", 20, columns)
    problem = problem_of(model_of("gaussian", x, y, **{"coefficients[x1]": tfd.HalfNormal(1)}))
    layout, point = problem.layout, tf.constant(np.cos(np.arange(problem.layout.size)))
    with tf.GradientTape() as tape:
        tape.watch(point)
        values, log_det = layout.constrain_with_log_det(point)
        columns = tf.concat([tf.reshape(values[name], [-1]) for name in layout.schema.shapes], 0)
    assert np.linalg.slogdet(tape.jacobian(columns, point))[1] == pytest.approx(float(log_det))
    np.testing.assert_allclose(layout.unconstrain(values), point, atol=1e-8)
    drawn = problem.sample_prior(4000, tf.constant([0, seed_shift.shift]))
    ratios = drawn[NAMES[2]] / drawn["noise_scale"] * y.std() * 20**0.5 * (x.shape[1] - 3) / 2
    assert scipy.stats.kstest(ratios, "halfcauchy").pvalue > 1e-5


@pytest.mark.parametrize("logit", [0.0, 3.0, 40.0])
def test_polya_gamma_draws_have_their_laplace_transform(logit):
    noise = Noise(tf.constant([0, seed_shift.shift]))
    draws = wide_regression.polya_gamma(2, tf.fill([1, 40_000], np.float64(logit)), noise)[0]
    for rate in np.array([0.5, 3]) / np.mean(draws):
        exact = (np.cosh(logit / 2) / np.cosh(np.sqrt(logit**2 / 4 + rate / 2))) ** 2
        terms = np.exp(-rate * draws)
        assert abs(terms.mean() - exact) < 5 * terms.std() / 200


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"coefficients": tb.horseshoe(9)}, "only 4 to shrink"),
        ({"coefficients[x0]": tb.horseshoe()}, "for all the coefficients"),
        ({"noise_scale": tb.horseshoe()}, "for all the coefficients"),
    ],
)
def test_a_misplaced_horseshoe_is_refused(priors, message):
    with pytest.raises(tb.ModelError, match=message):
        model_of("gaussian", *small("gaussian", 20, 4), **priors)
