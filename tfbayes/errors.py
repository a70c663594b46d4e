"""What tfbayes raises and warns."""

from typing import Any


class ModelError(ValueError):
    """The problem or the request is set up wrongly. Raised before any long work."""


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
