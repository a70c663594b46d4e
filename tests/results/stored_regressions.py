"""The regressions behind the stored files of formats 3 and 4. Changing one orphans its files."""

import json
import warnings

import numpy as np
import pandas as pd
import tensorflow_probability as tfp

import tfbayes as tb

tfd = tfp.distributions


def waves(count, rate):
    """Numbers that no generator's version can change."""
    return np.sin(rate * np.arange(count) ** 2.0)


def table():
    frame = pd.DataFrame({"x": 3 + waves(60, 1.0), "t": waves(60, 3.0), "n": 4 + np.arange(60) % 5})
    frame["g"] = np.array(["north", "south", "west"])[np.arange(60) % 3]
    frame["kind"] = np.array(["a", "b"])[np.arange(60) // 7 % 2]
    signal = 0.8 * (frame["x"] - 3) + 0.6 * (np.arange(60) % 3 - 1) + 0.7 * waves(60, 2.0)
    return frame.assign(
        real=10 + 2 * signal,
        positive=np.exp(signal),
        share=1 / (1 + np.exp(-signal)),
        yes=signal + waves(60, 5.0) > 0,
        count=np.floor(2 * np.exp(signal)) * (np.arange(60) % 11 > 0),
        successes=np.round(frame["n"] / (1 + np.exp(-signal))),
        grade=pd.cut(signal + waves(60, 5.0), [-9, -0.5, 0.5, 9], labels=["low", "mid", "high"]),
        stopped=np.arange(60) % 9 == 0,
    )


# By family: the formula and the options. Between them they have every kind of term and prior.
FAMILIES = {
    "gaussian": (["real ~ scale(x) * kind + s(t, k=5) + (x | g)", "noise_scale ~ t"], {}),
    "student": ("real ~ x + (1 + t || g)", {"row_weights": "n"}),
    "lognormal": ("positive ~ poly(x, 2) + C(kind, Sum)", {}),
    "gamma": ("positive ~ x + (1 | g)", {"priors": {"coefficients[x]": tfd.HalfNormal(2.0)}}),
    "weibull": ("positive ~ x + kind", {"censored": "stopped"}),
    "beta": (["share ~ x + bs(t, df=4)", "shape ~ 1 + (1 | kind)"], {}),
    "bernoulli": ("yes ~ 0 + kind + center(x)", {}),
    "binomial": ("successes ~ x + (1 | g/kind)", {"trials": "n"}),
    "poisson": ("count ~ x + offset(log(n)) + (1 | g)", {}),
    "negative_binomial": ("count ~ s(x, k=5)", {"priors": {"intercept": tfd.Normal(0.0, 9.0)}}),
    "zero_inflated_poisson": ("count ~ x + kind", {}),
    "ordinal": ("grade ~ x + (1 | g)", {}),
    "categorical": ("grade ~ x + (1 | kind)", {}),
}


def of_family(name):
    formula, options = FAMILIES[name]
    return tb.regression(formula, table(), family=name, **options)


def linear(**options):
    return tb.linear_regression(table()[["x", "kind", "g"]], table()["real"], **options)


def grouped():
    return tb.regression("real ~ x + (1 | g)", table())


_FEW_DRAWS = {"num_chains": 2, "num_warmup": 150, "num_draws": 25, "seed": 0}
# By file: the model, the method and its options.
RESULTS = {
    **{name: (lambda name=name: of_family(name), "sample", _FEW_DRAWS) for name in FAMILIES},
    "laplace": (grouped, "fit_laplace", {}),
    "vi": (lambda: of_family("poisson"), "fit_vi", {"seed": 0}),
    "linear": (linear, "sample", _FEW_DRAWS),
    "linear_laplace": (lambda: linear(intercept=False, noise_scale=1.5), "fit_laplace", {}),
    "linear_vi": (lambda: linear(prior_scale=20), "fit_vi", {"seed": 0}),
}
# By folder: the same, and the phase and step at which the run was interrupted.
UNFINISHED = {
    "sample": (grouped, "sample", {"seed": 1, "num_chains": 4}, ("sampling", 30)),
    "fit_vi": (grouped, "fit_vi", {"seed": 1}, (None, 300)),
    "linear": (linear, "sample", {"seed": 1, "num_chains": 4}, ("sampling", 30)),
}


def call(model, method, options, **more):
    with warnings.catch_warnings(action="ignore", category=tb.InferenceWarning):
        return getattr(tb, method)(model, progress=False, **options, **more)


def readings(name, result):
    """What a user could have reported from a result."""
    rows = table()[:4]
    prediction = result.predict(rows[["x", "kind", "g"]] if "linear" in name else rows)
    with warnings.catch_warnings(action="ignore", category=tb.InferenceWarning):
        pointwise = np.asarray(result.loo().pointwise)[:4]
    summary = result.summary()
    found = {"mean": prediction.mean(), "pointwise": pointwise, "summary": summary[["mean", "sd"]]}
    if prediction.mean().ndim == 1:
        found["variance"] = prediction.variance()
    return {"labels": list(summary.index)} | {k: np.ravel(v).tolist() for k, v in found.items()}


def write(folder, results=RESULTS, unfinished=UNFINISHED, read=readings):
    from tfbayes.runtime.progress import Progress
    from tfbayes.runtime.runner import Runner

    folder.mkdir()
    found = {}
    for name, (build, method, options) in results.items():
        (result := call(build(), method, options)).save(folder / f"{name}.npz")
        found[name] = read(name, result)
    lines = (f" {json.dumps(name)}: {json.dumps(each)}" for name, each in found.items())
    (folder / "readings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    advance, Runner._affordable_steps = Progress.advance, lambda *_: 10
    for name, (build, method, options, (phase, steps)) in unfinished.items():

        def interrupt(self, count, phase=phase, steps=steps):
            advance(self, count)
            if phase in (None, self._phase) and self._done >= steps:
                raise KeyboardInterrupt

        Progress.advance = interrupt
        try:
            call(build(), method, options, checkpoint=folder / f"unfinished_{name}")
        except KeyboardInterrupt:
            continue
        raise AssertionError(f"{name} was not interrupted.")
