"""A user's function that draws random numbers gets new ones for each draw, or is refused."""

import itertools
import random
import types
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.results import handmade
from tfbayes.models.target import as_problem
from tfbayes.runtime.compiled.batching import UserFunction

tfd = tfp.distributions
RNG, TF_RNG = np.random.default_rng(0), tf.random.Generator.from_seed(0)
HOLDER = types.SimpleNamespace(rng=np.random.default_rng(1))
NOISES = {
    "generator": lambda: RNG.normal(),
    "attribute": lambda: HOLDER.rng.normal(),
    "global": lambda: np.random.randn(),
    "scipy": lambda: scipy.stats.norm.rvs(),
    "python": lambda: random.gauss(0, 1),
    "fresh": lambda: np.random.default_rng().normal(),
    "tensorflow": lambda: tf.random.normal([]),
    "tensorflow generator": lambda: TF_RNG.normal([]),
    "tfp": lambda: tfd.Normal(0.0, 1.0).sample(),
}
RARE = {"rare": lambda: float(RNG.random() < 1e-9)}
COUNT = 400


@pytest.fixture(scope="module")
def fit():
    target = tb.Target(lambda p: -tf.reduce_sum(p["b"] ** 2), {"b": [0.0, 0], "mu": 0.0})
    return handmade.posterior(target, np.random.default_rng(2).normal(size=(1, COUNT, 3)))


@pytest.mark.parametrize("kind", NOISES)
def test_derive_draws_anew_for_each_draw(fit, kind):
    def noise(seed):
        return fit.derive(lambda p: p["mu"] + NOISES[kind](), seed=seed).draws - fit.draws["mu"]

    first = noise(1)
    assert scipy.stats.kstest(first.ravel(), "norm").pvalue > 1e-6
    assert kind == "fresh" or np.array_equal(first, noise(1))
    assert not np.allclose(first, noise(2))


def test_a_seed_leaves_the_users_generator_to_go_on(fit):
    rng = np.random.default_rng(3)
    fit.derive(lambda p: p["mu"] + rng.normal(), seed=1)
    assert rng.normal() in np.random.default_rng(3).normal(size=100)


def test_a_draw_in_a_branch_that_the_first_point_skips(fit):
    first = float(fit.draws["mu"][0, 0])
    found = fit.derive(lambda p: RNG.normal() if p["mu"] != first else 0.0).draws
    assert len(np.unique(found)) == COUNT


@pytest.mark.filterwarnings("ignore:Running as a plain graph")
@pytest.mark.parametrize("kind", ["generator", "tfp"])
def test_an_expectation_averages_over_the_noise(kind):
    found = tb.expectation(
        lambda x: (x + NOISES[kind]()) ** 2, tfd.Normal(0.0, 1.0), num_draws=4096, seed=0
    )
    assert found.value == pytest.approx(2, abs=5 * (8 / 4096) ** 0.5)
    assert found.standard_error == pytest.approx((8 / 4096) ** 0.5, rel=0.15)


def test_derive_takes_numpy_code(fit):
    x, b = np.arange(6.0).reshape(3, 2), fit.draws["b"]
    found = fit.derive(lambda p: {"z": x @ p["b"], "sum": p["b"].sum(), "a": np.exp(p["mu"])}).draws
    assert list(found) == ["z", "sum", "a"]
    np.testing.assert_allclose(found["z"], b @ x.T)
    np.testing.assert_allclose(found["sum"], b.sum(-1))
    np.testing.assert_allclose(fit.derive(lambda p: x @ p["b"]).draws, b @ x.T)
    np.testing.assert_allclose(
        fit.expectation(lambda p: p["b"].sum()).value, b.sum(-1).mean(), 1e-4
    )


def refused():
    return pytest.raises(tb.ModelError, match="draws random numbers")


@pytest.mark.parametrize("kind", NOISES | RARE)
def test_a_random_density_or_likelihood_is_refused(kind):
    noise = (NOISES | RARE)[kind]
    with refused():
        tb.sample(lambda x: -((x - noise()) ** 2))
    with refused():
        tb.Model(tfd.Normal(0.0, 1.0), lambda p, x: tfd.Normal(p + noise(), 1), None, np.ones(4))


@pytest.mark.parametrize("kind", ["generator", "tensorflow"])
def test_other_random_functions_are_refused(kind):
    noise, y = NOISES[kind], np.arange(4.0)
    with refused():
        tb.metropolis_hastings(lambda x: scipy.stats.norm.logpdf(x + float(noise())))
    with refused():
        prior = {"a": tfd.Normal(0.0, 1.0), "b": lambda a: tfd.Normal(a + noise(), 1)}
        tb.Model(prior, lambda p, x: tfd.Normal(p["b"], 1), None, y)
    with refused():
        tb.metropolis_hastings(
            tfd.Normal(0.0, 1.0), lambda x: tfd.Normal(x + noise(), 1), jit_compile=False
        )
    with refused():
        line = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        tb.neural_network(line, y[:, None], y, likelihood=lambda out: tfd.Normal(out + noise(), 1))


def test_numbers_that_are_the_same_at_every_call_are_allowed():
    def log_prob(x):
        fixed = np.random.default_rng(0).normal() + tfd.Normal(0.0, 1.0).sample(seed=(1, 2))
        return -((x - fixed) ** 2)

    as_problem(log_prob)


def events(chance):
    """Functions that give 1 with this chance, in ways that leave no generator to watch."""

    def endless():
        while True:
            yield float(np.random.default_rng().random() < chance)

    drawn = (RNG.random(2 * COUNT) < chance).astype(float).tolist()
    made, listed, nested = endless(), iter(drawn), (each for each in drawn)
    return {
        "made inside": lambda: float(np.random.default_rng().random() < chance),
        "legacy": lambda: float(np.random.RandomState().rand() < chance),
        "python": lambda: float(random.Random().random() < chance),
        "yielded": lambda: next(made),
        "listed": lambda: next(listed),
        "nested": lambda: next(nested),
        "popped": lambda: drawn.pop(),
    }


@pytest.mark.parametrize("kind", events(0))
def test_a_rare_event_is_not_frozen(fit, kind):
    event, never = events(0.05)[kind], events(0)[kind]
    count = fit.derive(lambda p: 0 * p["mu"] + event()).draws.sum()
    assert 0 < count < 0.15 * COUNT
    with refused():
        as_problem(lambda x: -((x - never()) ** 2))


def test_a_rare_event_is_seen_through_autograph():
    def log_prob(x):
        return -(x**2) if x > 0 else x + np.random.default_rng().poisson(1e-9)

    with refused():
        as_problem(log_prob)


def test_a_tf_function_does_not_freeze_a_draw(fit):
    @tf.function
    def noisy(p):
        return 0 * p["mu"] + np.random.normal()

    class Density:
        @tf.function
        def log_prob(self, x):
            return -((x - np.random.default_rng().poisson(1e-9)) ** 2)

    assert scipy.stats.kstest(fit.derive(noisy, seed=0).draws.ravel(), "norm").pvalue > 1e-6
    with pytest.raises(tb.ModelError, match="calls noisy, a tf.function"):
        fit.derive(lambda p: noisy(p) + 1)
    density = Density()
    for log_prob in (density.log_prob, lambda x: density.log_prob(x) + noisy({"mu": x})):
        with refused():
            as_problem(log_prob)


def test_fixed_seeds_and_counted_calls_are_allowed():
    calls = itertools.count()

    @tf.function
    def fixed(x):
        return x - np.random.RandomState(0).rand() - np.random.default_rng(0).normal()

    def log_prob(x):
        next(calls)
        shift = np.random.RandomState(0).rand() + scipy.stats.norm.rvs(random_state=1)
        return -((fixed(x) - shift - random.Random(0).random()) ** 2)

    as_problem(log_prob)


def test_plain_code_is_not_traced_again(monkeypatch):
    y, prior = np.ones(3, "f"), tfd.Normal(0.0, 1.0)

    def log_prob(x):
        return prior.log_prob(x) + tf.reduce_sum(tfd.Normal(x, 1.0).log_prob(np.log(y)))

    function = UserFunction(log_prob, tf.constant(0.0), name="log_prob")
    monkeypatch.delattr(UserFunction, "_trace")
    assert not function.draws_in_python(log_prob)
    with pytest.raises(AttributeError, match="_trace"):
        function.draws_in_python(lambda x: log_prob(x) + RNG.normal())


def test_a_seed_holds_across_threads(fit):
    def derived(seed):
        return fit.derive(lambda p: p["mu"] + np.random.normal(), seed=seed).draws

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(derived, range(3))), [*map(derived, range(3))])


def test_a_random_function_may_itself_derive():
    few = handmade.posterior(tb.Target(lambda x: -(x**2), 0.0), np.zeros((1, 4, 1)))

    def outer(x):
        shift = float(x)
        return few.derive(lambda inner: inner + shift + np.random.normal()).mean()

    assert len(np.unique(few.derive(outer, seed=0).draws)) == 4
