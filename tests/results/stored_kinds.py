"""More kinds of model behind stored files of format 4. Changing one orphans its files."""

import numpy as np
import tensorflow_probability as tfp

import tfbayes as tb
from tests.results.stored_regressions import table as plain_table

tfd = tfp.distributions


def table():
    frame = plain_table().assign(step=np.arange(60))
    lacks = np.arange(60)[:, None] % [7, 11] == 1
    return frame.assign(some_x=frame["x"].mask(lacks[:, 0]), some_g=frame["g"].mask(lacks[:, 1]))


def _of(formula, **options):
    return lambda: tb.regression(formula, table(), **options)


def series():
    y = table()["real"].to_numpy()
    return tb.time_series(
        tfp.sts.Sum([tfp.sts.LocalLevel(observed_time_series=y)], 10.0, None, y), y
    )


_CURVE = {"nonlinear": True, "priors": {f"{k}_intercept": tfd.Normal(1, 9) for k in ("a", "b")}}
_SHRUNK = _of("real ~ x * kind + t + n", priors={"coefficients": tb.horseshoe(1)})
_IN_TIME = _of("real ~ x + trend(step) + season(step, period=3)")
_RING = "[('north', 'south'), ('south', 'west')]"
_FEW = {"num_chains": 2, "num_warmup": 60, "num_draws": 25, "seed": 0}
# As in `stored_regressions`.
RESULTS = {
    "in_time": (_IN_TIME, "sample", _FEW),
    "in_time_vi": (_IN_TIME, "fit_vi", {"seed": 0, "num_steps": 200}),
    "ar": (_of("count ~ x + ar(step)", family="poisson"), "fit_laplace", {}),
    "places": (_of(f"real ~ gp(x) + spatial(g, {_RING})"), "fit_vi", {"seed": 0, "num_steps": 200}),
    "series": (series, "sample", _FEW),
    "cox": (_of("positive ~ x", family="cox", censored="stopped"), "sample", _FEW),
    "quantile": (_of("real ~ x", family="quantile", quantile=0.7), "sample", _FEW),
    "hurdle": (
        _of("count ~ x", family="hurdle_poisson", priors={"zero_probability": 0.2}),
        "fit_laplace",
        {},
    ),
    "curve": (_of(["real ~ a * exp(b * x / 9)", "a ~ (1 | g)", "b ~ 1"], **_CURVE), "sample", _FEW),
    "horseshoe": (_SHRUNK, "sample", _FEW),
    "horseshoe_vi": (_SHRUNK, "fit_vi", {"seed": 0, "num_steps": 200}),
    "imputed": (_of("real ~ s(some_x, k=5) + some_g", missing="impute"), "sample", _FEW),
}
_LONGER = {"seed": 1, "num_chains": 4, "num_draws": 80}
UNFINISHED = {
    "one_block": (_IN_TIME, "sample", _LONGER, ("sampling", 30)),
    "gibbs": (_SHRUNK, "sample", _LONGER, ("sampling", 30)),
}


def readings(name, result):
    """What holds whichever random numbers a later release predicts with."""
    summary = result.summary()
    found = {"labels": list(summary.index), "summary": np.ravel(summary[["mean", "sd"]]).tolist()}
    if name == "series":
        return found | {"mean": result.forecast(2).log_prob([10.0, 11.0]).tolist()}
    return found | {"mean": result.predict(table().dropna()[:4]).mean().tolist()}
