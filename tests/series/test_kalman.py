"""`time_series` against TFP's own state-space models."""

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.models.target import problem_of

sts, tfd = tfp.sts, tfp.distributions

COUNT, AHEAD = 9, 3
RNG = np.random.default_rng(0)
WHOLE, DESIGN = 3 + RNG.normal(size=COUNT).cumsum(), RNG.normal(size=(COUNT + AHEAD, 2))
Y = np.where(np.isin(range(COUNT), [0, 4]), np.nan, WHOLE)
SEEN = {"observed_time_series": WHOLE}
STRUCTURES = {
    "trend and seasons": lambda: [
        sts.LocalLinearTrend(**SEEN),
        sts.Seasonal(3, [1, 2, 1], **SEEN),
        sts.LinearRegression(DESIGN),
    ],
    "damped and autoregressive": lambda: [
        sts.SemiLocalLinearTrend(**SEEN),
        sts.Autoregressive(2, **SEEN),
        sts.SmoothSeasonal(np.float64(4.5), np.array([1.0, 2.0]), **SEEN),
    ],
    "regressions": lambda: [
        sts.LocalLevel(**SEEN),
        sts.Seasonal(2, constrain_mean_effect_to_zero=False, **SEEN),
        sts.DynamicLinearRegression(DESIGN, **SEEN),
        sts.SparseLinearRegression(DESIGN),
    ],
    "no states": lambda: [sts.LinearRegression(DESIGN)],
}
SLOW = pytest.mark.slow
NAMES = [pytest.param(name, marks=[SLOW] * (place > 1)) for place, name in enumerate(STRUCTURES)]


def joint_normal(structure, values):
    """The mean and covariance of all the steps, from the matrices that TFP gives."""
    model = structure.make_state_space_model(COUNT + AHEAD, values)
    mean, root = model.initial_state_prior.mean().numpy(), model.initial_state_prior.scale
    root, means, rows, noise = root.to_dense().numpy(), [], [], []
    for step in range(COUNT + AHEAD):
        reading = model.get_observation_matrix_for_timestep(step).to_dense().numpy()[0]
        own = model.get_observation_noise_for_timestep(step)
        means, rows = [*means, reading @ mean + own.mean()[0]], [*rows, reading @ root]
        noise.append(own.variance()[0])
        move = model.get_transition_matrix_for_timestep(step).to_dense().numpy()
        added = model.get_transition_noise_for_timestep(step)
        mean, root = move @ mean + added.mean().numpy(), np.c_[move @ root, added.scale.to_dense()]
    rows = np.array([np.pad(each, (0, len(rows[-1]) - len(each))) for each in rows])
    return np.array(means), rows @ rows.T, np.array(noise)


@pytest.mark.parametrize("name", NAMES)
def test_the_filter_and_the_smoother_are_those_of_tfps_model(name):
    structure = sts.Sum(STRUCTURES[name](), **SEEN)
    series = problem_of(tb.time_series(structure, Y)).structure
    shapes = series.parameters.layout.schema.shapes
    values = {key: RNG.uniform(0.2, 0.7, shape) for key, shape in shapes.items()}
    mean, signal, noise = joint_normal(structure, tf.nest.map_structure(tf.constant, values))
    seen, whole = np.flatnonzero(~np.isnan(Y)), signal + np.diag(noise)
    inverse, errors = np.linalg.inv(whole[np.ix_(seen, seen)]), Y[seen] - mean[seen]
    draws = {key: np.repeat(np.array(value)[None], 4096, 0) for key, value in values.items()}
    one = {key: value[:1] for key, value in draws.items()}

    exact = scipy.stats.multivariate_normal(cov=np.linalg.inv(inverse))
    assert series.total(one)[0] == pytest.approx(exact.logpdf(errors), abs=1e-7)
    assert series.total(one)[0] != pytest.approx(exact.logpdf(errors + 0.01), abs=1e-7)

    smoothed = mean + signal[:, seen] @ inverse @ errors
    covariance = signal - signal[:, seen] @ inverse @ signal[seen]
    found = series.moments(one, COUNT + AHEAD)
    np.testing.assert_allclose(found["mean"][0], smoothed, atol=1e-7)
    np.testing.assert_allclose(found["variance"][0], np.diag(covariance), atol=1e-7)
    sds = np.diag(inverse) ** -0.5
    left_out = scipy.stats.norm.logpdf(inverse @ errors * sds**2, 0, sds)
    np.testing.assert_allclose(found["left out"][0, seen], left_out, atol=1e-7)

    paths, sds = series.paths(draws, COUNT + AHEAD).sum(2), np.sqrt(np.diag(covariance)) + 1e-6
    assert np.abs((paths.mean(0) - smoothed) / sds).max() < 4.5 / 64
    assert np.abs((np.cov(paths.T) - covariance) / np.outer(sds, sds)).max() < 0.1


@pytest.mark.parametrize("is_alone", [False, pytest.param(True, marks=SLOW)])
def test_the_density_is_tfps_in_its_own_dtype(is_alone):
    y = tfp.sts.MaskedTimeSeries(Y.astype(np.float32), np.isnan(Y))
    structure = sts.LocalLevel(observed_time_series=y)
    structure = structure if is_alone else sts.Sum([structure], observed_time_series=y)
    problem = problem_of(tb.time_series(structure, y))
    values = {each.name: tf.constant([0.3, 0.8]) for each in structure.parameters}
    expected = structure.joint_distribution(y).log_prob(values)
    np.testing.assert_allclose(problem.log_prob(values, problem.data), expected, 1e-5)
    assert problem.dtype == tf.float32
