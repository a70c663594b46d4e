"""How the time of `tb.fit_laplace` grows with the number of groups, at 10 rows each."""

import numpy as np
import pandas as pd

import tfbayes as tb
from benchmarks.harness import timed


def laplace_growth(groups):
    rng = np.random.default_rng(0)
    codes = np.repeat(np.arange(groups), 10)
    x, noise = rng.normal(size=(2, len(codes)))
    table = pd.DataFrame({"g": codes, "x": x, "y": x + rng.normal(size=groups)[codes] + noise})
    seconds, fit = timed(
        lambda: tb.fit_laplace(tb.regression("y ~ x + (1 | g)", table), progress=False)
    )
    yield {"seconds": seconds, "ok": fit.diagnostics.ok}
