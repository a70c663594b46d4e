"""Choosing the form of a network's curvature, by what it costs to hold and to predict with."""

from tfbayes import options
from tfbayes.errors import ModelError
from tfbayes.networks.network import BayesianNetwork
from tfbayes.runtime.memory import require_memory

MOST_FOR_FULL = 1500
_MOST_PRODUCTS_FOR_CLASSES = 2**34
# A large classifier's prediction may take this many products for each number of its forward pass.
_MOST_PRODUCTS_A_NUMBER = 4
# The most values of `y` in a low rank form, and the most numbers: at first, and after updates.
_MOST_RANK, _MOST_AT_FIRST, _MOST_IN_ALL = 1024, 2**21, 2**23
# The numbers that a row's backward passes may compute by default.
_MOST_FOR_A_ROW = 2**29


def choose(curvature: str, network: BayesianNetwork, num_rows: int) -> str:
    """One of the options of `curvature`, or "low rank", which is "full" for few rows."""
    kind = options.choice("curvature", curvature, ("auto", "full", "kronecker", "diagonal"))
    weights, head, size = network.weights, network.head, network.weights.size
    rank = num_rows * head.width
    is_few = size > MOST_FOR_FULL and rank <= _MOST_RANK and rank * size <= _MOST_AT_FIRST
    if kind == "auto" and is_few and not (weights.tables or weights.has_convolutions):
        return "low rank"
    if kind == "full":
        require_memory(
            5 * 8.0 * size**2,
            f"Full curvature for {size:,} weights is a matrix of {size:,} x {size:,} "
            f"({8 * size**2 / 1e9:,.1f} GB), and working with it",
            'Use curvature="kronecker" or "diagonal", or weights="last_layer".',
            on_device=True,
        )
    products = (head.num_classes or 0) * size**2
    is_affordable = size <= MOST_FOR_FULL and num_rows * products <= _MOST_PRODUCTS_FOR_CLASSES
    if weights.is_expensive and weights.has_convolutions:
        is_affordable &= products <= _MOST_PRODUCTS_A_NUMBER * weights.row_cost
    return ("full" if is_affordable else "kronecker") if kind == "auto" else kind


def refuse_a_pass_for_each_pixel(network: BayesianNetwork, sites: int) -> None:
    """Unless the user chose the weights, or the fit is cheap all the same."""
    head, weights, chosen = network.head, network.weights, network.choices.weights
    is_hidden = (
        sites == 1 and head.width > head.shape[-1] and len(weights.last) < len(weights.places)
    )
    is_slow = head.width * weights.row_cost > _MOST_FOR_A_ROW
    if is_hidden and is_slow and isinstance(chosen, str) and chosen == "auto":
        raise ModelError(
            f"With uncertain hidden layers, each of a row's {head.width:,} outputs needs its own "
            'backward pass, to fit and to predict. Pass weights="last_layer" to neural_network, or '
            'use fit_vi. To wait for it, pass weights="all".'
        )


def can_grow_to(rank: int, size: int) -> bool:
    """Whether a low rank form of `size` weights can take so many values of `y`."""
    return rank <= _MOST_RANK and rank * size <= _MOST_IN_ALL
