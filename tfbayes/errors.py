"""The errors and warnings of tfbayes."""

import contextlib
import contextvars
import importlib
import inspect
import operator
import os
import warnings
from collections.abc import Iterator
from typing import Any

_is_quiet = contextvars.ContextVar("is_quiet", default=False)


class ModelError(ValueError):
    """The problem or the request is set up wrongly. Raised before any long work."""


class FunctionError(ModelError):
    """A function that the user wrote has raised an error, which is this one's `__cause__`."""


class InferenceError(RuntimeError):
    """A run cannot go on.

    Attributes:
        partial: The result so far, where there is one, else None.
        draws: The draws of `partial`, else None.
        info: Facts about the failure. Each is also an attribute, as in `error.acceptance_rate`.
    """

    def __init__(self, message: str, *, partial: Any = None, **info: Any) -> None:
        super().__init__(message)
        self.partial = partial
        self.draws = getattr(partial, "draws", None)
        self.info = info
        vars(self).update(info)


class InferenceWarning(UserWarning):
    """A result failed its verdict. The same sentences are in `result.diagnostics.problems`."""


class PrivateAPIError(ImportError):
    """A private API of a dependency has moved. No fallback may catch this."""


def caused_by(error: BaseException | None, *kinds: type[BaseException]) -> bool:
    """Whether `error` is of one of these types, or wraps one, as Keras and AutoGraph do."""
    while error is not None and not isinstance(error, kinds):
        error = error.__context__
    return error is not None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Give none of the library's warnings on this thread. The process's filters are untouched."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Warn at the line that called the library."""
    if _is_quiet.get():
        return
    package = os.path.dirname(__file__) + os.sep
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def private_member(owner: object, name: str) -> Any:
    """Fetch a private member of another library from an object, or from the module of that name.

    Call this where the member is used, so that a release that moves it breaks only that feature.
    """
    try:
        holder = importlib.import_module(owner) if isinstance(owner, str) else owner
        return operator.attrgetter(name)(holder)
    except (ImportError, AttributeError) as error:
        # For a user's subclass, name the library's class that it derives from.
        modules = [owner] if isinstance(owner, str) else [k.__module__ for k in type(owner).__mro__]
        place = next((k for k in modules if k.startswith(("keras", "tensorflow"))), modules[0])
        raise moved(name, place) from error


def moved(name: str, module: str) -> PrivateAPIError:
    return PrivateAPIError(
        f"This feature needs {name} from {module}, which the installed release of "
        f"{module.partition('.')[0]} has moved. Upgrade tfbayes, or install the versions that "
        "it is tested with: TensorFlow 2.22, TensorFlow Probability 0.25 and Keras 3.16."
    )
