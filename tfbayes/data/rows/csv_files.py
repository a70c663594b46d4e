"""Checking that TensorFlow's CSV reader gives the numbers that are in the files.

It fills an empty cell with its column's default, and `make_csv_dataset` infers a default of 0 and
float32. Neither shows in the rows, so the columns that are at risk are read again, in float64.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfbayes.data.rows.pipelines import FileList, has_stage
from tfbayes.errors import ModelError

_ROWS_A_BATCH = 2**14
# The rounding that a value may suffer, as a share of its column's sd.
_MOST_ROUNDING = 1e-3
_REMEDY = (
    "Pass column_defaults, with tf.constant([np.nan], tf.float64) for each column of numbers and "
    'tf.constant([""]) for each of text, in the order of the file.'
)


class _Reader(NamedTuple):
    """The arguments of a CSV op, in its order. `defaults` are by the column's place in the file."""

    compression: bytes
    buffer_size: int
    has_header: bool
    separator: bytes
    has_quotes: bool
    missing_text: bytes
    defaults: dict[int, np.ndarray]

    def read(self, files: list, defaults: dict[int, tf.Tensor], size: int) -> Iterator[tuple]:
        options = self.separator, self.has_quotes, self.missing_text, [*defaults]
        rows = tf.data.experimental.CsvDataset(
            files,
            [*defaults.values()],
            self.compression,
            self.buffer_size,
            self.has_header,
            *options,
        )
        with contextlib.suppress(tf.errors.OpError):  # The dataset's own pass reports these.
            yield from rows.batch(size).as_numpy_iterator()

    def names(self, files: list) -> dict[int, str]:
        texts = dict.fromkeys(self.defaults, tf.constant([""]))
        first = next(self._replace(has_header=False).read(files, texts, 1), ())
        named = zip(self.defaults, first if self.has_header else (), strict=False)
        return {place: cells[0].decode(errors="replace") for place, cells in named}


def check_csv_files(
    dataset: tf.data.Dataset, own: Callable[[int], slice], used: Collection[str]
) -> None:
    """Refuse a dataset that fills in or rounds off the numbers of its CSV files.

    Args:
        own: Gives the slice of so many files that this worker checks.
        used: The names of the columns that matter, if they are known.
    """
    if not has_stage(dataset, "Csv", "Interleave", "FlatMap"):
        return
    files = FileList(dataset)
    for names, *arguments in files.csv_arguments():
        options, (selected, *defaults, excluded) = arguments[:6], arguments[6:]
        count = len(defaults) + len(excluded)
        places = selected.tolist() or [k for k in range(count) if k not in excluded]
        by_place = dict(zip(places, defaults, strict=True))
        reader = _Reader(*[each.item() for each in options] + [by_place])
        paths = files.names if names is None else names.ravel().tolist()
        if paths := paths[own(len(paths))]:
            _check(reader, paths, used)


def _check(reader: _Reader, files: list, used: Collection[str]) -> None:
    names = reader.names(files)
    is_known = bool(used) and set(used) <= set(names.values())
    at_risk = {
        place: default
        for place, default in reader.defaults.items()
        if default.dtype == np.float32 or (default.dtype != object and np.any(default == 0))
        if not is_known or names[place] in used
    }
    if not at_risk:
        return
    shown = [repr(names.get(place, place)) for place in at_risk]
    rounding, sums, origin = np.zeros(len(at_risk)), np.zeros((3, len(at_risk))), None
    exact = dict.fromkeys(at_risk, tf.constant([np.nan], tf.float64))
    for batch in reader.read(files, exact, _ROWS_A_BATCH):
        for name, values, default in zip(shown, batch, at_risk.values(), strict=True):
            if np.any(default == 0) and np.isnan(values).any():
                raise ModelError(
                    f"Column {name} of the CSV files has empty cells, which the dataset fills with "
                    f"0. {_REMEDY} They are then missing values, which map() can fill in."
                )
        values = np.ma.masked_invalid(np.stack(batch, 1))
        origin = values.mean(0).filled(0) if origin is None else origin
        sums += [((values - origin) ** power).sum(0).filled(0) for power in range(3)]
        rounding = np.maximum(rounding, abs(values - values.astype(np.float32)).max(0).filled(0))
    mean, square = sums[1:] / np.maximum(sums[0], 1)
    sds = np.sqrt(np.maximum(square - mean**2, 0))
    for name, default, error, sd in zip(shown, at_risk.values(), rounding, sds, strict=True):
        if default.dtype == np.float32 and 1e-6 * error < sd < error / _MOST_ROUNDING:
            raise ModelError(
                f"The dataset reads column {name} of the CSV files as float32, which moves its "
                f"values by up to {error:.2g}, beside an sd of {sd:.2g}. {_REMEDY}"
            )
