"""`python -m tfbayes`: every method on a problem with a known answer, then a regression."""

import argparse
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tfbayes.diagnostics.verdict import Diagnostics

tfd = tfp.distributions

_BY_PROPOSAL = tb.rejection_sample, tb.importance_sample, tb.metropolis_hastings
_METHODS: list[Callable] = [*_BY_PROPOSAL, tb.sample, tb.smc_sample, tb.fit_vi, tb.fit_laplace]


def _log_prob(x: tf.Tensor) -> tf.Tensor:
    parts = [tfd.Normal(1.0, 0.5).log_prob(x), tfd.Normal(0.0, 1.0).log_prob(x)]
    return tf.reduce_logsumexp(parts, axis=0)


def _print_row(name: str, values: Sequence[float | None], checks: Diagnostics | None) -> None:
    numbers = "".join(f"{'-' if value is None else f'{value:.3f}':>10}" for value in values)
    verdict = "" if checks is None else "  ok" if checks.ok else "  failed"
    print(f"{name:<20}{numbers}{verdict}", flush=True)


def _save(figure: plt.Figure, path: Path) -> None:
    figure.savefig(path)
    plt.close(figure)


def _worked_example(folder: Path) -> None:
    print("The unnormalised density N(x; 1, 0.5^2) + N(x; 0, 1), by every method:\n")
    print(f"{'':<20}{'integral':>10}{'mean':>10}{'variance':>10}  verdict")
    _print_row("exact", (2.0, 0.5, 0.875), None)

    def moments(x: tf.Tensor) -> tf.Tensor:
        return tf.exp(_log_prob(x)) * tf.stack([1.0, x, x**2])

    integrals = tb.integrate(moments, tfd.Normal(0.0, 2.0), seed=0, progress=False)
    mass = integrals.value[0]
    mean, square = integrals.value[1:] / mass
    _print_row("integrate", (mass, mean, square - mean**2), integrals.diagnostics)

    target, doubts = tb.Target(_log_prob, 0.0), []
    for method in _METHODS:
        result, name = method(target, seed=0, progress=False), method.__name__
        mass = None if result.log_evidence is None else math.exp(result.log_evidence.value)
        _print_row(name, (mass, result.mean(), result.variance()), result.diagnostics)
        doubts += [f"{name}: {problem}" for problem in result.diagnostics.problems]
        _save(result.plot(), folder / f"{name}.png")
    print("\nfit_vi and fit_laplace fit a Gaussian, and this density is skewed.")
    print("The best Gaussian by KL(q || p) has mean 0.517 and variance 0.768.")
    for doubt in doubts:
        print(f"- {doubt}")


def _regression(folder: Path) -> None:
    print("\nA regression on 60 rows of response = 1 + 2 dose + noise of sd 1.5:\n")
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"dose": rng.uniform(0, 5, 60)})
    frame["response"] = 1 + 2 * frame["dose"] + rng.normal(0, 1.5, 60)
    model = tb.linear_regression(frame[["dose"]], frame["response"])
    posterior = tb.sample(model, seed=0, progress=False)
    print(posterior)

    new = pd.DataFrame({"dose": [0.0, 2.5, 10.0]})
    table = pd.concat([new, posterior.predict(new).to_dataframe()], axis=1)
    table.insert(1, "true_mean", 1 + 2 * new["dose"])
    print("\nIts predictions:\n")
    print(table.to_string(index=False, float_format="{:.3f}".format))

    ax = posterior.predict(pd.DataFrame({"dose": np.linspace(-2, 10, 100)})).plot()
    ax.plot(frame["dose"], frame["response"], "k.")
    _save(ax.figure, folder / "regression.png")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tfbayes", description=__doc__)
    purpose = "where to save the plots"
    parser.add_argument("folder", nargs="?", type=Path, default="tfbayes-demo", help=purpose)
    folder = parser.parse_args(arguments).folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {folder} ({error.strerror}). Name another one.")
    plt.switch_backend("agg")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tb.InferenceWarning)  # The verdicts are printed instead.
        _worked_example(folder)
        _regression(folder)
    print(f"\nThe plots are in {folder}.")


if __name__ == "__main__":
    main()
