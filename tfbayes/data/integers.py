"""Which whole numbers and booleans stay as they are, for a function that the user wrote.

TensorFlow does not promote types, so a column that is multiplied must be floats, and one that
indexes or masks must not. Only the user's function knows which it is.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from tfbayes.data.reader import Reader
from tfbayes.errors import FunctionError

Choice = TypeVar("Choice")
Made = TypeVar("Made")

_MOST_READERS = 24


def readers(example: Any, name: str, dtype: tf.DType, integers_first: bool) -> Iterator[Reader]:
    """With all such parts as floats, with all as they are, and then with the fewest as they are."""
    kept = Reader.of(example, name, dtype, True)
    parts = kept.integer_parts()
    some = (each for size in range(1, len(parts)) for each in itertools.combinations(parts, size))
    ends = [tuple(parts), ()][:: 1 if integers_first else -1] if parts else [()]
    for keep in itertools.islice(itertools.chain(ends, some), _MOST_READERS):
        yield kept if len(keep) == len(parts) else Reader.of(example, name, dtype, keep)


def first_that_runs(attempt: Callable[[Choice], Made], choices: Iterable[Choice]) -> Made:
    """What `attempt` gives for the first choice on which the user's function does not raise."""
    failures = []
    for choice in choices:
        try:
            return attempt(choice)
        except FunctionError as error:
            failures.append(error)
    first, *others = failures
    if others and str(others[0]) != str(first):
        other = str(others[0].__cause__)[:400]
        raise FunctionError(
            f"{first}\nWith whole numbers and booleans read the other way, as floats or as they "
            f"are, it failed with: {other}"
        ) from first.__cause__
    raise first
