"""The problem of a result's rows and some more, with the same priors and encodings."""

import numpy as np
import tensorflow as tf

from tfbayes.data.appending import appended
from tfbayes.data.rows.nests import Batch, censored_sides, length, row_weights, take
from tfbayes.data.rows.opening import open_rows
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.rows.streams import is_dataset
from tfbayes.errors import ModelError
from tfbayes.formulas import appending
from tfbayes.formulas.linear import LinearModel
from tfbayes.formulas.model import FormulaModel
from tfbayes.models.joints.problem import built_rows, joint_problem
from tfbayes.models.joints.structure import JointRows
from tfbayes.models.problem import Problem
from tfbayes.models.target import checked_density
from tfbayes.models.written_model import WrittenModel
from tfbayes.networks.fits import folds as network_folds
from tfbayes.results.updates import NewRows
from tfbayes.series import model as series
from tfbayes.series.series import Series

_NO_ROOM = (
    "An update keeps the model's parameters, and none stands for a new category. Make the model "
    "again with all rows, and fit that."
)


def with_rows(problem: Problem, new: NewRows) -> Problem:
    """The problem with the `new` rows after its own. All are numbered anew."""
    if problem.is_streamed or is_dataset(new.x):
        raise ModelError(
            "update takes arrays or a table, and a model whose rows are in memory. Join datasets "
            "with concatenate and fit again, or make this result the prior of a Model of the rest."
        )
    if isinstance(problem.structure, Series | JointRows) and new.extra_columns:
        raise ModelError(f"This model's rows have no {[*new.extra_columns][0]}. Leave it out.")
    if isinstance(problem.structure, Series):
        if new.y is not None:
            raise ModelError("A time series takes its next values alone, as in update(y).")
        return series.with_later(problem.structure, new.x)
    try:
        if isinstance(problem.structure, FormulaModel):
            if new.y is not None:
                raise ModelError("A formula finds its response in the table. Leave y out.")
            return appending.with_rows(problem, new.x, new.extra_columns)
        return _on(problem, _all_rows(problem, new))
    except ModelError as error:
        if "unseen category" in str(error) or "would have the classes" in str(error):
            raise ModelError(f"{error} {_NO_ROOM}") from error
        raise


def added_rows(before: Problem, after: Problem) -> Batch:
    """The new rows, encoded."""
    return take(after.observed.rows.sample, slice(before.num_rows, None))


def only_adds_rows(before: Problem, after: Problem) -> bool:
    """Whether the parameters are the same, and the old rows are encoded as they were."""
    is_alike = after.layout.schema.labels() == before.layout.schema.labels()
    return is_alike and _keeps_old_rows(before, after)


def _keeps_old_rows(before: Problem, after: Problem) -> bool:
    kept = take(after.observed.rows.sample, slice(before.num_rows))
    both = (tf.nest.flatten([k["x"], k["y"]]) for k in (before.observed.rows.sample, kept))
    return all(
        _are_alike(one, other) for one, other in zip(*both, strict=True) if one.dtype != tf.string
    )


def _are_alike(one: tf.Tensor, other: tf.Tensor) -> bool:
    # An op such as a log rounds an entry differently by its place in the array.
    share = 1e-6 if one.dtype == tf.float32 else 1e-9
    return one.shape == other.shape and np.allclose(one, other, share, 1e-12, equal_nan=True)


def _on(problem: Problem, given: Rows) -> Problem:
    structure = problem.structure
    if problem.kind == "network":
        after: Problem = network_folds.on_rows(structure, given)
    elif isinstance(structure, JointRows):
        rows = built_rows(structure.function, given, structure.observed)
        after = checked_density(joint_problem(rows, "JointModel"))
    elif isinstance(structure, LinearModel):
        after = structure.on(given, problem.learned)
    else:
        after = structure.on(given)
    if not _keeps_old_rows(problem, after):
        raise ModelError(
            "The model's x or y has been changed in place since it was made, so its rows are "
            "lost. Give the model copies of arrays that you go on to overwrite."
        )
    return after


def _all_rows(problem: Problem, new: NewRows) -> Rows:
    old, structure = problem.observed, problem.structure
    if isinstance(structure, WrittenModel) and not problem.is_separable:
        raise ModelError(
            "The likelihood closes over arrays with a value for each row, so it cannot take more "
            "rows. Pass those arrays as part of x."
        )
    is_built = isinstance(structure, JointRows) and structure.form
    if not (problem.kind == "network" or hasattr(structure, "on") or is_built):
        raise ModelError("This model takes no more rows. Make it again with all, and fit that.")
    if new.trials is not None:
        raise ModelError("trials is for a binomial regression. Leave it out.")
    if (old.given.sample.x is None) != (new.x is None):
        wanted = "None, as the model's was" if new.x is not None else "like the model's, not None"
        raise ModelError(f"x must be {wanted}.")
    if new.censored is None and censored_sides(old.rows.sample).any():
        raise ModelError("The model has censored rows. Pass censored, with 0 where y was observed.")
    given = open_rows(Given(new.x, new.y, new.row_weights, new.censored)).sample
    if isinstance(structure, JointRows):  # It is built on all the rows before any is encoded.
        count = length(structure.targets(given.y))
        structure.inputs(given.x)
        return Rows(
            Given(*(appended(*k, count) for k in zip(old.given.sample, given[:2], strict=False)))
        )
    both = old.rows.sample, old.encoder.encode(given)
    shapes = [tuple(each["y"].shape[1:]) for each in both]
    if shapes[0] != shapes[1]:
        raise ModelError(f"A row of y has shape {shapes[1]}, but the model's have {shapes[0]}.")
    weights, sides = (np.concatenate([*map(of, both)]) for of in (row_weights, censored_sides))
    x, y = (
        appended(*each, length(both[1])) for each in zip(old.given.sample[:2], given, strict=False)
    )
    is_weighted = any("row_weights" in each for each in both)
    return Rows(Given(x, y, weights if is_weighted else None, sides if sides.any() else None))
