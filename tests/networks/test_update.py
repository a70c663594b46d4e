"""Adding rows to a Laplace fit, an earlier fit as a prior, and drawn functions."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfbayes as tb
from tests.networks import dense
from tests.networks.dense import update
from tfbayes.models.target import as_problem
from tfbayes.networks.laplace import forms
from tfbayes.results.base import internals

layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:The object being serialized")

RNG = np.random.default_rng(0)
X, X_NEW = RNG.normal(size=(240, 2)), RNG.normal(size=(6, 2))
NOISE, PRIOR, FIRST = 0.3, 0.8, 40
ERRORS = NOISE * RNG.normal(size=len(X))
Y = 0.5 + X @ [1.0, -0.5] + ERRORS
FIXED = {"prior_scale": PRIOR, "noise_scale": NOISE}


def line(units=1):
    return keras.Sequential([keras.Input((2,)), layers.Dense(units, name="line")])


def curved(units=4):
    """A network, and rows that lie around its own outputs, as if it had been trained on them."""
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(units, "tanh", bias_initializer="random_normal", name="hidden")
    network = keras.Sequential([keras.Input((2,)), hidden, layers.Dense(1, name="last")])
    network.set_weights([3 * each for each in network.get_weights()])
    return network, network(X).numpy()[:, 0] + ERRORS


def in_steps(fit, x, y, edges=(FIRST, FIRST + 1, 100, None)):
    for start, stop in zip(edges, edges[1:], strict=False):
        fit = update(fit, x[start:stop], y[start:stop])
    return fit


def assert_matches(found, wanted, sds, share):
    """The means within so many posterior sds, and the sds within that share."""
    sd = np.sqrt(dense.flat(wanted.variance()))
    assert np.abs((dense.flat(found.mean()) - dense.flat(wanted.mean())) / sd).max() < sds
    np.testing.assert_allclose(np.sqrt(dense.flat(found.variance())), sd, share)


def kalman(network, y, first, rest):
    """The mean and variance at X_NEW of the linearised network, given the rows `rest` too."""
    (outputs, slopes), (at_new, new) = (dense.jacobian(network, x) for x in (X[:rest], X_NEW))
    covariance = dense.covariance(slopes, NOISE, PRIOR)
    step = covariance @ slopes[first:, 0].T @ (y[:rest] - outputs[:, 0])[first:] / NOISE**2
    return (at_new + new @ step)[:, 0], dense.variances(new, covariance)[:, 0]


@pytest.fixture(scope="module")
def bent():
    network, y = curved()
    y = y + 0.3 * (np.arange(len(y)) >= FIRST)
    model = tb.neural_network(network, X[:FIRST], y[:FIRST], **FIXED)
    first = tb.fit_laplace(model)
    return network, y, model, first, in_steps(first, X, y)


def test_a_linear_network_gets_the_fit_of_all_rows_with_its_noise_and_evidence():
    y = Y + ERRORS * (np.arange(len(Y)) >= FIRST)  # The later rows are twice as noisy.
    model = tb.neural_network(line(), X[:FIRST], y[:FIRST], prior_scale=PRIOR)
    first, wanted = (tb.fit_laplace(k, jit_compile=False) for k in (model, model.with_data(X, y)))
    found = in_steps(first, X, y)
    assert found.diagnostics.ok and found.info["num_rows"] == len(X)
    assert_matches(found, wanted, 0.02, 0.01)
    assert found.info["noise_scale"] == pytest.approx(wanted.info["noise_scale"], rel=0.01)
    assert first.info["noise_scale"] < 0.7 * wanted.info["noise_scale"]
    assert found.log_evidence.value == pytest.approx(wanted.log_evidence.value, abs=0.1)
    assert found.loo().elpd == pytest.approx(wanted.loo().elpd, abs=0.5)


def test_a_nonlinear_network_gets_the_posterior_of_its_linearisation(bent):
    network, y, _, first, fit = bent
    (mean, variance), found = kalman(network, y, FIRST, len(X)), fit.predict(X_NEW)
    assert fit.diagnostics.ok
    np.testing.assert_allclose(found.mean(), mean, atol=1e-3)
    np.testing.assert_allclose(found.epistemic_variance(), variance, 1e-3)
    assert np.abs(first.predict(X_NEW).mean() - mean).max() > 0.2


def test_a_round_traces_nothing_and_reads_no_old_row(bent):
    _, y, model, _, fit = bent
    problem = internals(fit)[0].problem
    fit.predict(X_NEW).mean_draws(1)
    wanted, traces = update(fit, X[:3], y[:3]).predict(X_NEW).mean(), problem.cache.num_traces
    spoiled = pickle.loads(pickle.dumps(fit))
    internals(spoiled)[0].problem.structure.rows.sample["x"] *= np.nan
    np.testing.assert_allclose(update(spoiled, X[:3], y[:3]).predict(X_NEW).mean(), wanted, 1e-5)
    for count in (1, 2, 7):
        fit = update(fit, X[:count], y[:count])
        fit.predict(X[: 10 * count]).mean_draws(1)
    assert problem.cache.num_traces == traces


def test_an_updated_fit_is_saved_served_and_drawn_from(bent, tmp_path):
    _, y, model, _, fit = bent
    wanted = fit.predict(X_NEW)
    fit.save(tmp_path / "fit")
    for own in (model, model.with_data(X, y)):  # The first rows, or all of them.
        loaded = tb.load(tmp_path / "fit", own)
        np.testing.assert_array_equal(loaded.predict(X_NEW).mean(), wanted.mean())
    assert update(loaded, X[:1], y[:1]).loo().pointwise.shape == (len(X) + 1,)
    with pytest.raises(tb.ModelError, match="does not match"):
        tb.load(tmp_path / "fit", model.with_data(X, -y))
    np.testing.assert_allclose(
        fit.to_keras()(X_NEW), [wanted.mean(), wanted.variance()], 1e-3, 1e-5
    )
    error = np.sqrt(wanted.epistemic_variance() / 2000)
    for mean in (
        wanted.mean_draws(2000, seed=0).mean(0),
        fit.sample(2000, seed=0).predict(X_NEW).mean(),
    ):
        assert np.all(np.abs(mean - wanted.mean()) < 4.5 * error)


def test_a_drawn_function_is_a_mean_draw_and_has_its_slopes(bent, tmp_path):
    fit, x = bent[-1], tf.constant(X_NEW, tf.float32)
    fit.to_keras(sample=3).save(tmp_path / "drawn.keras")
    drawn = keras.saving.load_model(tmp_path / "drawn.keras")
    with tf.GradientTape() as tape:
        tape.watch(x)
        values = drawn(x)

    def wanted(x, seed=3):
        return fit.predict(x).mean_draws(1, seed=seed)[0]

    np.testing.assert_allclose(values, wanted(X_NEW), atol=1e-4)
    assert np.abs(values - wanted(X_NEW, 4)).max() > 0.01
    slopes = [(wanted(X_NEW + step) - wanted(X_NEW - step)) / 0.02 for step in 0.01 * np.eye(2)]
    np.testing.assert_allclose(tape.gradient(values, x), np.transpose(slopes), 0.02, 0.01)
    for options, message in [
        ({"sample": "a"}, "be a seed"),
        ({"sample": 0, "interval": 0.9}, "one f"),
    ]:
        with pytest.raises(tb.ModelError, match=message):
            fit.to_keras(**options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")
@pytest.mark.parametrize(
    ("likelihood", "width", "method", "options"),
    [
        ("categorical", 2, "fit_laplace", {"curvature": "kronecker"}),
        ("poisson", 1, "fit_laplace", {}),
        ("lognormal", 1, "fit_vi", {"num_steps": 50}),
        ("bernoulli", 1, "importance_sample", {"num_draws": 500}),
    ],
)
def test_every_method_and_kind_of_y_gives_drawn_functions(likelihood, width, method, options):
    y = np.exp(Y) if likelihood == "lognormal" else 1 * (Y > 0)
    model = tb.neural_network(line(width), X, y, likelihood=likelihood)
    result = getattr(tb, method)(model, seed=0, jit_compile=False, **options)
    wanted, other = (result.predict(X_NEW).mean_draws(1, seed=seed)[0] for seed in (5, 6))
    np.testing.assert_allclose(result.to_keras(sample=5).predict(X_NEW, verbose=0), wanted, 1e-4)
    assert not np.allclose(other, wanted, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("curvature", ["full", "kronecker"])
@pytest.mark.parametrize("likelihood", ["bernoulli", "student"])
def test_other_families_come_near_the_fit_of_all_rows(likelihood, curvature):
    rng, x = np.random.default_rng(1), np.random.default_rng(2).normal(size=(1200, 2))
    eta = x @ [1.0, -0.5]
    y = (
        eta + rng.standard_t(4, len(x))
        if likelihood == "student"
        else eta > rng.logistic(size=len(x))
    )
    model = tb.neural_network(line(), x[:600], y[:600], likelihood=likelihood, prior_scale=PRIOR)
    first, wanted = (
        tb.fit_laplace(each, curvature=curvature, jit_compile=False)
        for each in (model, model.with_data(x, y))
    )
    found = in_steps(first, x, y, (600, 601, 1200))
    assert found.diagnostics.ok
    assert_matches(found, wanted, 0.3, 0.06)
    with pytest.raises(AssertionError):
        assert_matches(first, wanted, 0.3, 0.06)


@pytest.mark.slow
def test_an_update_that_leaves_the_old_curvature_behind_fails_its_verdict():
    x, rng = np.tile(X, (4, 1)), np.random.default_rng(1)
    y = np.r_[X[:, 0] > 0, -3 * x[len(X) :, 0] > rng.logistic(size=3 * len(X))]
    model = tb.neural_network(line(), X, y[: len(X)], likelihood="bernoulli", prior_scale=3)
    found = update(tb.fit_laplace(model, jit_compile=False), x[len(X) :], y[len(X) :])
    assert found.diagnostics.codes == ["linearisation"]
    with pytest.raises(AssertionError):
        assert_matches(found, tb.fit_laplace(model.with_data(x, y), jit_compile=False), 1, 1)
    assert not update(found, x[:1], y[:1]).diagnostics.ok


def test_rows_that_the_linearised_network_cannot_follow_fail_the_verdict(bent):
    found = update(bent[3], X, 3 * np.sin(4 * X[:, 0]))
    assert found.diagnostics.codes == ["linearisation"]


@pytest.mark.slow
def test_noise_that_changes_for_one_output_alone_fails_the_verdict():
    y = np.column_stack([Y, Y - ERRORS + ERRORS[::-1]])
    first = tb.fit_laplace(tb.neural_network(line(2), X[:120], y[:120]), jit_compile=False)
    assert update(first, X[120:], y[120:]).diagnostics.ok
    noisier = y[120:] + np.outer(2 * ERRORS[120:], [1, 0])
    assert update(first, X[120:], noisier).diagnostics.codes == ["linearisation"]


@pytest.mark.slow
def test_few_rows_keep_a_wide_networks_curvature_whole(monkeypatch, tmp_path):
    monkeypatch.setattr(forms, "MOST_FOR_FULL", 50)
    monkeypatch.setattr(forms, "_MOST_RANK", 60)
    network, y = curved(30)
    model = tb.neural_network(network, X[:20], y[:20], **FIXED)
    fit = in_steps(first := tb.fit_laplace(model), X, y, (20, 21, 40))
    assert internals(fit)[1].surrogate.is_low_rank and fit.info["curvature"] == "full"
    whole = in_steps(tb.fit_laplace(model, curvature="full"), X, y, (20, 40))
    assert_matches(fit, whole, 1e-3, 1e-3)
    assert fit.log_evidence.value == pytest.approx(whole.log_evidence.value, abs=1e-2)
    (mean, variance), found = kalman(network, y, 20, 40), fit.predict(X_NEW)
    np.testing.assert_allclose(
        [found.mean(), found.epistemic_variance()], [mean, variance], 2e-3, 1e-4
    )
    np.testing.assert_allclose(
        found.mean_draws(4000, seed=0).var(0), variance, 4.5 * (2 / 4000) ** 0.5
    )
    np.testing.assert_allclose(fit.to_keras()(X_NEW)[1], found.variance(), 1e-3)
    point = whole.distribution.sample(seed=(0, 0))
    np.testing.assert_allclose(*(k.distribution.log_prob(point) for k in (fit, whole)), atol=0.05)
    fit.save(tmp_path / "fit")
    np.testing.assert_array_equal(
        tb.load(tmp_path / "fit", model).predict(X_NEW).mean(), found.mean()
    )

    later = update(first, X[20:], y[20:], row_weights=1e-9 + 0 * y[20:])
    assert later.info["curvature"] == "kronecker"
    assert_matches(later, tb.fit_laplace(model, curvature="kronecker"), 1e-3, 0.02)


@pytest.mark.slow
def test_tables_weights_datasets_and_validation_rows_are_taken():
    table, counts = pd.DataFrame(X, columns=["a", "b"]), 1 + np.arange(100) % 3
    y = pd.Series(Y, name="y")
    model = tb.neural_network(
        line(), table[:40], y[:40], validation=(table[140:], y[140:]), **FIXED
    )
    first = tb.fit_laplace(model, jit_compile=False)
    weighted = update(first, table[40:140][["b", "a"]], y[40:140], row_weights=counts)
    copies = update(first, X[40:140].repeat(counts, 0), Y[40:140].repeat(counts))
    assert_matches(weighted, copies, 1e-3, 1e-3)
    assert 0.8 < weighted.info["noise_factor"] < 1.2
    assert weighted.contrast("a").mean() == pytest.approx(1, abs=0.1)
    rows = tf.data.Dataset.from_tensor_slices((X[40:140], Y[40:140], counts)).batch(32)
    assert_matches(update(first, rows, None), copies, 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[0], Y[:1], "x"),
        (X[:3], Y[:2], "3 rows"),
        (X[:3], None, "y is missing"),
        (X[:2], [0, np.nan], "y"),
        (X[:2], X[:2], "outputs a row"),
    ],
)
def test_bad_rows_are_refused(bent, x, y, message):
    with pytest.raises(tb.ModelError, match=message):
        update(bent[3], x, y)


@pytest.mark.slow
def test_a_fit_or_its_distribution_as_the_prior_gives_the_update(bent):
    network, y, _, first, wanted = bent
    for prior in (first, first.distribution):
        model = tb.neural_network(network, X[FIRST:], y[FIRST:], prior=prior, noise_scale=NOISE)
        found = tb.fit_laplace(model)
        assert_matches(found, wanted, 0.01, 1e-3)
    gain = wanted.log_evidence.value - first.log_evidence.value
    assert found.log_evidence.value == pytest.approx(gain, abs=0.02)
    assert_matches(*(update(fit, X, y) for fit in (found, wanted)), 0.01, 1e-3)
    for options, message in [
        ({}, "'noise_scale' is absent in the prior"),
        ({"noise_scale": NOISE, "weights": "last_layer"}, "'hidden.kernel'"),
        (FIXED, "Leave one of them out"),
        ({"prior": 1.0}, "pass prior_scale"),
    ]:
        with pytest.raises(tb.ModelError, match=message):
            tb.neural_network(network, X, y, **{"prior": first} | options)
    with pytest.raises(tb.ModelError, match="Leave out curvature"):
        tb.fit_laplace(model, curvature="diagonal")


@pytest.mark.slow
@pytest.mark.parametrize("curvature", ["full", "kronecker", "auto"])
def test_the_prior_that_a_fit_makes_has_the_fits_density(curvature, monkeypatch):
    monkeypatch.setattr(forms, "MOST_FOR_FULL", 5)
    network, y = curved()
    first = tb.fit_laplace(tb.neural_network(network, X[:12], y[:12]), curvature=curvature)
    problem = as_problem(tb.neural_network(network, X, y, prior=first))
    draws = problem.sample_prior(4000, tf.constant((0, 1)))
    found = np.hstack([np.reshape(draws[k], (4000, -1)) for k in list(first.mean())[:-1]]).var(0)
    np.testing.assert_allclose(found, dense.flat(first.variance()), 4.5 * (2 / 4000) ** 0.5)
    point = {name: value[0] for name, value in draws.items()}
    found = problem.parameters.log_prior(point, problem.data["constants"])
    np.testing.assert_allclose(found, first.distribution.log_prob(point), atol=0.01)


@pytest.mark.slow
def test_each_method_can_give_and_take_a_prior():
    network = line()
    early = tb.neural_network(network, X[:FIRST], Y[:FIRST], **FIXED)
    wanted = tb.fit_laplace(early.with_data(X[:80], Y[:80]), jit_compile=False)

    def later(prior):
        return tb.neural_network(network, X[FIRST:80], Y[FIRST:80], prior=prior, noise_scale=NOISE)

    for prior in (tb.fit_vi(early, seed=0).distribution, tb.sample(early, seed=0)):
        assert_matches(tb.fit_laplace(later(prior)), wanted, 0.2, 0.08)
    drawn = tb.sample(later(tb.fit_laplace(early, jit_compile=False)), seed=0)
    assert drawn.diagnostics.ok
    assert_matches(drawn, wanted, 0.2, 0.1)


@pytest.mark.slow
def test_a_prior_passes_on_its_doubts_and_needs_its_own_backbone():
    network, y = curved()
    with pytest.warns(tb.InferenceWarning, match="no better"):
        first = tb.fit_laplace(tb.neural_network(network, X, -y, weights="last_layer"))
    with pytest.warns(tb.InferenceWarning, match="In the prior"):
        tb.fit_laplace(tb.neural_network(network, X, y, weights="last_layer", prior=first))
    network.set_weights([1 + each for each in network.get_weights()])
    with pytest.raises(tb.ModelError, match="fixed weights have changed"):
        tb.neural_network(network, X, y, weights="last_layer", prior=first)
