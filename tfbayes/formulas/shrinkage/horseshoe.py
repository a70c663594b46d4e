"""`horseshoe`: the user's request for a prior under which few coefficients are far from 0."""

from dataclasses import dataclass

from tfbayes import options


@dataclass(frozen=True)
class Horseshoe:
    expected: float | None


def horseshoe(expected: float | None = None) -> Horseshoe:
    """The regularised horseshoe (Piironen and Vehtari, 2017), for a regression's "coefficients".

    It does not depend on the columns' units. A coefficient with a prior of its own is not shrunk.

    Args:
        expected: A guess at how many coefficients are far from 0. By default a tenth of the
            columns or of the rows, whichever are fewer.
    """
    return Horseshoe(options.positive_number("expected", expected))
