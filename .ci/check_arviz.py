"""Check the export and the diagnostics against whichever ArviZ is installed."""

import warnings

import arviz as az
import numpy as np
import tensorflow_probability as tfp

import tfbayes as tb

tfd = tfp.distributions


def check_export() -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 2))
    model = tb.linear_regression(x, x @ [1.0, -2.0] + rng.normal(size=50))
    posterior = tb.sample(model, seed=0)
    data, ours = posterior.to_arviz(), posterior.summary()
    theirs = az.summary(data, round_to="none").loc[ours.index]
    for column in ("mean", "ess_bulk", "r_hat"):
        np.testing.assert_allclose(ours[column], theirs[column].astype(float), rtol=0.02)
    loo = az.loo(data)
    assert 2 < (loo.p_loo if hasattr(loo, "p_loo") else loo.p) < 6, loo
    bfmi = az.bfmi(data)
    assert np.min(bfmi if isinstance(bfmi, np.ndarray) else bfmi["energy"].values) > 0.3, bfmi


def check_pareto_k() -> None:
    """Weights of N(0, 1) over N(0, s²) have a tail of shape 1 - s², and none if s > 1."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tb.InferenceWarning)
        narrow, wide = (
            tb.importance_sample(tfd.Normal(0.0, 1.0), tfd.Normal(0.0, scale), seed=0)
            for scale in (0.3, 2.0)
        )
    assert narrow.info["pareto_k"] > 0.6 and not narrow.diagnostics.ok, narrow.info
    assert wide.info["pareto_k"] <= 0 and wide.diagnostics.ok, wide.info


if __name__ == "__main__":
    check_export()
    check_pareto_k()
    print(f"The export and the diagnostics agree with ArviZ {az.__version__}.")
