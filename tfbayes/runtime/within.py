"""`within`: running every call of a function in a context."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def within(
    context: Callable[[], AbstractContextManager],
) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value]]:
    """With contextlib's own decorator, warnings would name its line and not the user's."""

    def decorated(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
            with context():
                return function(*args, **kwargs)

        return call

    return decorated
