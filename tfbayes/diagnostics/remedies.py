"""What each kind of caller can do about a fault. A `Model` has no `constraints`, for instance."""

from typing import NamedTuple


class Remedies(NamedTuple):
    """Advice for error messages: instructions in lower case, without a full stop.

    Attributes:
        start: How to start elsewhere.
        support: How to keep the parameters where the density is defined.
        float64: How to compute in double precision.
    """

    start: str
    support: str
    float64: str


TARGET = Remedies(
    "start elsewhere with init",
    "declare the support with constraints",
    "use dtype=tf.float64",
)
BARE_FUNCTION = Remedies(
    "pass Target(log_prob, init) with another start",
    "pass Target(log_prob, init, constraints=...) to declare the support",
    "pass Target(log_prob, init, dtype=tf.float64)",
)
DISTRIBUTION = Remedies(
    "pass Target(distribution.log_prob, init) with another start",
    "pass Target(distribution.log_prob, init, constraints=...) to declare the support",
    "give the distribution np.float64 numbers",
)
MODEL = Remedies(
    "start elsewhere with Model(..., init=...)",
    "choose priors that allow only values at which the likelihood is defined",
    "give the prior np.float64 numbers",
)
JOINT = Remedies(
    "choose priors under which the data are possible",
    "choose priors that allow only values at which the later nodes are defined",
    "give the joint np.float64 numbers",
)
LINEAR_REGRESSION = Remedies(*["centre and scale x and y"] * 3)
REGRESSION = Remedies(
    "choose priors that allow the values in the data",
    "choose priors that allow the values in the data, or a family that suits the response",
    "centre and scale the columns",
)
TIME_SERIES = Remedies(
    "make the structure with observed_time_series=y, so that its priors suit the series",
    "choose priors that allow every value that the structure's bijectors do",
    "make the structure from a float64 series",
)
NETWORK = Remedies(
    "train the network again, on scaled data",
    "scale x and y, and use a likelihood that is defined for every output",
    'build the network with dtype="float64"',
)


def sentence(instruction: str) -> str:
    return instruction[0].upper() + instruction[1:]
