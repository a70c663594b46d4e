"""Export to ArviZ."""

import contextlib
from typing import Any

import numpy as np

from tfbayes.data.rows.nests import batch_of, row_weights
from tfbayes.diagnostics import statistics
from tfbayes.models.problem import Problem
from tfbayes.prediction.predictor import Fitted
from tfbayes.results.draws import DrawSet
from tfbayes.runtime.memory import require_memory


def to_arviz(sample: DrawSet, problem: Problem | None, fitted: Fitted) -> Any:
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise ImportError(
            "to_arviz needs ArviZ. Run `pip install arviz`, or install tfbayes with its [arviz] "
            "extra."
        ) from error
    (chains, draws), values, stats = sample.shape, sample.values, sample.stats
    if sample.weights is not None:  # ArviZ takes all draws to count equally.
        chosen = statistics.resample(sample.weights.ravel(), draws)
        chosen = np.random.default_rng(0).permutation(chosen)
        values, stats = ({k: v[:, chosen] for k, v in each.items()} for each in (values, stats))
    sample_coordinates = {"chain": np.arange(chains), "draw": np.arange(draws)}

    def group(arrays: dict, labels: dict, leading: dict = sample_coordinates) -> Any:
        variables, coordinates = {}, dict(leading)
        for name, array in arrays.items():
            axes = [f"{name}_dim_{axis}" for axis in range(array.ndim - len(leading))]
            coordinates |= dict(zip(axes, map(np.arange, array.shape[len(leading) :]), strict=True))
            named = zip(axes, labels.get(name, ()), strict=False)
            coordinates |= {axis: values for axis, values in named if values is not None}
            variables[name] = ([*leading, *axes], np.array(array))
        return xarray.Dataset(variables, coordinates, {"inference_library": "tfbayes"})

    groups = {"posterior": group(values, {name: sample.schema.labels_of(name) for name in values})}
    if stats:
        groups["sample_stats"] = group(stats, {})
    if problem and (predictor := problem.predictor):
        observed = problem.in_memory().observed
        rows, index = batch_of(observed.data), {"y": [observed.index.to_numpy()]}
        y = rows["y"].numpy()
        remedy = "Keep fewer draws, with thin."
        require_memory(32.0 * chains * draws * y.size, "The pointwise log likelihood", remedy)
        flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in values.items()}
        pointwise = np.concatenate([*predictor.pointwise(fitted, flat, rows)], 1)
        pointwise = pointwise * row_weights(rows)
        groups["log_likelihood"] = group({"y": pointwise.reshape(chains, draws, -1)}, index)
        groups["observed_data"] = group({"y": predictor.observed(y)}, index, {})
        with contextlib.suppress(NotImplementedError):  # A user's distribution may not draw.
            replicates = predictor.replicates(fitted, flat, rows).reshape(chains, draws, *y.shape)
            groups["posterior_predictive"] = group({"y": replicates}, index)
    tree = xarray.DataTree.from_dict(groups)
    # `from_dict` differs between ArviZ 0.x and 1.x; a DataTree is common ground.
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
