"""Tempering a network's likelihood."""

from tfbayes.networks.network import BayesianNetwork

# At 1, a large classifier fits its rows worse than the network did, and predicts worse too (Wenzel
# et al., 2020, "How good is the Bayes posterior in deep neural networks really?").
_COLD = 0.1


def temperature_for(network: BayesianNetwork, wanted: float | None) -> float:
    is_cold = network.weights.is_expensive and network.head.is_classifier and not network.is_linear
    return wanted or (_COLD if is_cold else 1.0)


def notes_on(temperature: float) -> tuple[str, ...]:
    """For the verdict."""
    note = (
        f"At a temperature of {temperature:g} each row counts for {1 / temperature:g}, so this is "
        "not the posterior itself. Pass temperature=1 for that."
    )
    return () if temperature == 1 else (note,)
