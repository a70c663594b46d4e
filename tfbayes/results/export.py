"""Export to ArviZ."""

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from tfbayes.data.rows.nests import batch_of, row_weights
from tfbayes.diagnostics import statistics
from tfbayes.models.problem import Problem
from tfbayes.prediction.predictor import Fitted
from tfbayes.results.answers.sensitivity import log_priors
from tfbayes.results.draws import DrawSet
from tfbayes.runtime.memory import require_memory


def to_arviz(sample: DrawSet, problem: Problem | None, fitted: Fitted, by_row: bool) -> Any:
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
        for given, name in _netcdf_names(arrays).items():
            array = arrays[given]
            axes = [f"{name}_dim_{axis}" for axis in range(array.ndim - len(leading))]
            coordinates |= dict(zip(axes, map(np.arange, array.shape[len(leading) :]), strict=True))
            named = zip(axes, labels.get(given, ()), strict=False)
            coordinates |= {axis: values for axis, values in named if values is not None}
            variables[name] = ([*leading, *axes], np.array(array))
        return xarray.Dataset(variables, coordinates, {"inference_library": "tfbayes"})

    groups = {"posterior": group(values, {name: sample.schema.labels_of(name) for name in values})}
    if stats:
        groups["sample_stats"] = group(stats, {})
    flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in values.items()}
    if problem and problem.predictor:
        terms = log_priors(problem, flat)
        groups["log_prior"] = group({k: v.reshape(chains, draws) for k, v in terms.items()}, {})
    if by_row and problem and (predictor := problem.predictor):
        observed = problem.in_memory().observed
        rows, index = batch_of(observed.data), {"y": [_netcdf_labels(observed.index)]}
        y = rows["y"].numpy()
        remedy = "Pass by_row=False, or keep fewer draws with thin."
        require_memory(32.0 * chains * draws * y.size, "The pointwise log likelihood", remedy)
        if predictor.has_pointwise:
            pointwise = np.concatenate([*predictor.left_out(fitted, flat, rows)], 1)
            pointwise = pointwise * row_weights(rows)
            groups["log_likelihood"] = group({"y": pointwise.reshape(chains, draws, -1)}, index)

        def labelled(values: np.ndarray) -> np.ndarray:
            values = observed.names.labelled(values)
            return values.astype(str) if values.dtype == object else values

        groups["observed_data"] = group({"y": labelled(predictor.observed(y))}, index, {})
        with contextlib.suppress(NotImplementedError):  # A user's distribution may not draw.
            replicates = predictor.replicates(fitted, flat, rows).reshape(chains, draws, *y.shape)
            groups["posterior_predictive"] = group({"y": labelled(replicates)}, index)
    tree = xarray.DataTree.from_dict(groups)
    # `from_dict` differs between ArviZ 0.x and 1.x; a DataTree is common ground.
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def _netcdf_names(names: Collection[str]) -> dict[str, str]:
    """Each variable's name in the export, which cannot hold a "/" or be that of a dimension."""
    found: dict[str, str] = {}
    for name in names:
        found[name] = name.replace("/", "_")
        taken = {"chain", "draw", *(found.get(other, other) for other in names if other != name)}
        while found[name] in taken:
            found[name] += "_"
    return found


def _netcdf_labels(index: pd.Index) -> np.ndarray:
    """Row labels that a file can hold: any but numbers and plain dates become text."""
    labels = index.to_numpy()
    return np.array([*map(str, labels)]) if labels.dtype == object else labels
