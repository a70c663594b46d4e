"""How every sampler is timed and scored on a reference posterior."""

import arviz
import numpy as np

from benchmarks import posteriordb
from benchmarks.harness import timed

TARGET_ESS = 4000
PILOT_DRAWS = 1000
MAX_DRAWS = 20_000


def smallest_ess(columns):
    """The smallest bulk ESS among [chain, draw] arrays."""
    return float(np.min([arviz.ess(column, method="bulk") for column in columns]))


class Trials:
    """One posterior's data, and timed calls of a sampler on it."""

    def __init__(self, folder, name):
        self.name = name
        self.data = posteriordb.load_data(folder, name)
        self.reference = posteriordb.load_reference(folder, name)

    def run(self, sample, *, setting, setup, repeats):
        """Yield a record for the first call, with `setup` seconds added, and for each warm one.

        `sample(seed, num_draws)` returns named draws on the host and its count of gradients,
        warm-up included. The first call sizes the later ones to reach about `TARGET_ESS`.
        """
        first = self._measure(sample, 0, PILOT_DRAWS)
        yield first | {"setting": setting, "first": True, "seconds": setup + first["seconds"]}
        num_draws = int(min(MAX_DRAWS, PILOT_DRAWS * TARGET_ESS / first["ess"]))
        for seed in range(1, repeats + 1):
            yield self._measure(sample, seed, num_draws) | {"setting": setting, "first": False}

    def _measure(self, sample, seed, num_draws):
        seconds, (draws, gradients) = timed(sample, seed, num_draws)
        labelled = posteriordb.to_reference(self.name, draws, self.data)
        columns = [labelled[label] for label in self.reference]
        mean_error, sd_ratio = posteriordb.accuracy(labelled, self.reference)
        return {
            "seconds": seconds,
            "ess": smallest_ess(columns),
            "gradients": int(gradients),
            "shape": columns[0].shape,
            "mean_error": mean_error,
            "sd_ratio": sd_ratio,
        }
