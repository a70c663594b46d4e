"""Whether predictions hold on validation rows: on the whole, and in each tenth of their range."""

import numpy as np
import scipy.special

from tfbayes.assessment import scores
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.networks.heads import Head

_PROB, _LEAST_COVERAGE = 0.9, 0.8
# How far the errors may lean to one side, in predictive sds.
_MAX_BIAS = 0.6
_MAX_GAP, _MAX_GAP_IN_A_TENTH = 0.05, 0.1
# A fault counts only if chance would give it this rarely, which is about so many sds out.
_CHANCE, _CHANCE_SDS = 1e-4, 3.9
_MORE_TRAINING = "Check that the validation rows are like the training rows, and train it further."


def of_numbers(head: Head, errors: np.ndarray, means: np.ndarray, y: np.ndarray) -> list[Doubt]:
    """Check the bias and coverage of numeric predictions. `errors` are in predictive sds."""
    if doubts := _bias(errors, slice(None), "over all"):  # It would spoil the coverage too.
        return doubts
    covered = np.abs(errors) <= np.quantile(np.abs(errors), _PROB)
    tenths = scores.tenths(means)
    for place in np.argsort([covered[rows].mean() for rows in tenths]):
        hits = covered[tenths[place]]
        is_real = scipy.special.bdtr(hits.sum(), len(hits), _PROB) < _CHANCE
        if hits.mean() < _LEAST_COVERAGE and is_real:
            sizes = [np.abs(y - means)[rows].mean() for rows in (tenths[0], tenths[-1])]
            grows = y.min() > 0 and sizes[1] > 2 * sizes[0]
            sentence = (
                f"90% intervals cover only {hits.mean():.0%} of the validation rows in "
                f"{_named(place, tenths)} of predictions. "
            )
            return [Doubt("coverage", sentence + _remedy(head, grows))]
    biases = (_bias(errors, k, f"in {_named(at, tenths)} of") for at, k in enumerate(tenths))
    return next(filter(None, biases), [])


def _bias(errors: np.ndarray, rows: np.ndarray | slice, where: str) -> list[Doubt]:
    mean, count = errors[rows].mean(), len(errors[rows])
    if abs(mean) <= errors.std() * max(_MAX_BIAS, _CHANCE_SDS / count**0.5):
        return []
    message = (
        f"On the validation rows, y lies {'above' if mean > 0 else 'below'} the mean by "
        f"{abs(mean):.1f} predictive sds {where} predictions. {_MORE_TRAINING}"
    )
    return [Doubt("calibration", message)]


def _remedy(head: Head, grows_with_a_positive_y: bool) -> str:
    if not head.parameters:
        return f"The network's own scales are off there. {_MORE_TRAINING}"
    if grows_with_a_positive_y and not head.on_log_scale:
        return (
            "The errors grow with y, so model it on the log scale: train the network on log(y), "
            'and pass y in its own units with likelihood="lognormal".'
        )
    return (
        "One noise scale does not suit all rows: give the network an output for the scale, and use "
        'likelihood="heteroscedastic".'
    )


def of_classes(shares: np.ndarray, classes: np.ndarray) -> list[Doubt]:
    """Check the calibration of class probabilities, `shares`, which are [case, class]."""
    if shares.shape[1] == 2:  # Errors on the two sides would cancel in the confidence.
        claimed, hits, what = shares[:, 1], classes == 1, "class 1"
    else:
        (claimed, hits), what = scores.confidence_and_hits(shares, classes), "the likeliest class"
    tenths = scores.tenths(claimed)
    said, found = (np.array([each[rows].mean() for rows in tenths]) for each in (claimed, hits))
    sizes = np.array([len(rows) for rows in tenths])
    chance = np.sqrt((said * (1 - said) + 1 / sizes) / sizes)
    gaps, worst = np.abs(said - found), int(np.argmax(np.abs(said - found) / chance))
    is_off_in_a_tenth = gaps[worst] > max(_MAX_GAP_IN_A_TENTH, _CHANCE_SDS * chance[worst])
    is_real = scipy.special.chdtrc(len(tenths), np.square(gaps / chance).sum()) < _CHANCE
    if not (is_off_in_a_tenth or (is_real and gaps.mean() > _MAX_GAP)):
        return []
    sentence = (
        f"The probabilities are off on the validation rows, at any temperature: in "
        f"{_named(worst, tenths)} of them, {what} is given {said[worst]:.0%} and occurs in "
        f"{found[worst]:.0%}. {_MORE_TRAINING} class_set keeps its coverage regardless."
    )
    return [Doubt("calibration", sentence)]


def _named(place: int, tenths: list) -> str:
    names = {0: "the lowest tenth", len(tenths) - 1: "the highest tenth"}
    return names.get(place, f"tenth {place + 1}, from the lowest,")
