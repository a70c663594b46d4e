"""One problem and one call of each long-running method, the same in every process."""

import functools
import hashlib
import json
import os
import select
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfbayes as tb
from tests import seed_shift
from tfbayes.runtime import archive
from tfbayes.runtime.replicas import Replicas

seed_shift.install()  # Child processes do not read conftest.py.

CALLS = {
    "metropolis_hastings": {"num_warmup": 600, "num_draws": 1500, "thin": 2},
    "sample": {"target_ess": 1000},
    "fit_vi": {},
}
X = np.linspace(-1, 3, 20)
Y = 1 + 2 * X + np.sin(7 * X)
# A bound on hangs, not a speed. Three workers on two busy cores need minutes.
PATIENCE = 600


@functools.cache
def model():
    return tb.linear_regression(X, Y, prior_scale=5, noise_scale=1)


def exact():
    """The posterior's means and sds."""
    design = np.column_stack([X, np.ones_like(X)])
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 25)
    return covariance @ design.T @ Y, np.sqrt(np.diag(covariance))


def assert_exact(result):
    table, (mean, sd) = result.summary(), exact()
    assert result.diagnostics.ok, result.diagnostics
    if isinstance(result, tb.Posterior):
        assert table["ess_bulk"].min() > 400
        assert np.all(np.abs(table["mean"] - mean) < 4 * table["mcse_mean"])
    else:
        assert np.all(np.abs(table["mean"] - mean) < 0.1 * sd)
    np.testing.assert_allclose(table["sd"], sd, rtol=0.1)


def latest_snapshot(folder):
    return archive.read(max(folder.glob("snapshot-*")))[1]


def call(name, target=None, **options):
    options = {**CALLS[name], "seed": 1, "progress": False, **options}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tb.InferenceWarning)  # Verdicts are compared instead.
        return getattr(tb, name)(target or model(), **options)


def digest(result):
    """Equal only for results that agree in every bit."""
    if isinstance(result, tb.Posterior):
        arrays = [
            *tf.nest.flatten(result.draws),
            *map(result.sample_stats.get, sorted(result.sample_stats)),
        ]
    else:
        arrays = [result.history.to_numpy(), *result.sample(3, seed=0).draws.values()]
    facts = repr((sorted(result.info.items()), result.diagnostics)).encode()
    return hashlib.sha256(b"".join([facts, *(each.tobytes() for each in arrays)])).hexdigest()


def tell(**message):
    print(json.dumps(message), flush=True)


class Child:
    """A module of this folder, run as a process that answers in lines of JSON."""

    def __init__(self, module, *arguments, log, prefix=()):
        self.log = log
        with open(log, "w") as errors:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-m", f"tests.runtime.{module}", *map(str, arguments)],
                cwd=Path(__file__).parents[2],
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,
            )

    def listen(self):
        ready, _, _ = select.select([self.process.stdout], [], [], PATIENCE)
        line = self.process.stdout.readline() if ready else b""
        assert line, f"The process ended or hung:\n{self.log.read_text()[-4000:]}"
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
        self.process.wait()
        self.process.stdout.close()


class WithAPeer(Replicas):
    """Stands for one of two workers. The other's answers are given."""

    def __init__(self, *answers):
        self.answers = list(answers)

    def share(self, values):
        answer = self.answers.pop(0)
        return np.stack([values, values if answer is None else answer])
