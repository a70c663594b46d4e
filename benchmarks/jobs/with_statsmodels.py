"""Maximum likelihood by statsmodels, which gives no draws."""

from statsmodels.tsa.statespace.structural import UnobservedComponents

from benchmarks.harness import timed
from benchmarks.series_cases import case


def series(name):
    own = case(name)
    parts = {"level": "lltrend" if own.has_slope else "llevel", "seasonal": own.period or None}
    yield {
        "seconds": timed(
            lambda: UnobservedComponents(own.y, exog=own.columns, **parts).fit(disp=False)
        )[0]
    }
