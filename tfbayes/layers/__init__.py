"""Variational layers and likelihood losses for Keras 3 models trained with `model.fit`.

The layers add their KL divergence, divided by `num_rows`, to the model's losses. With one of the
likelihood losses, the loss that Keras reports is the negative ELBO per row at any batch size.
"""

from tfbayes.ops import keras_backend

if keras_backend.is_on_tensorflow():
    from tfbayes.layers.convolution import Conv2D
    from tfbayes.layers.dense import Dense
    from tfbayes.layers.losses import (
        BernoulliNLL,
        CategoricalNLL,
        FamilyNLL,
        GaussianNLL,
        HeteroscedasticNLL,
    )
    from tfbayes.layers.noise import LearnedNoise
    from tfbayes.layers.serving import PosteriorPredictive  # noqa: F401  Registered for load_model.

__all__ = [
    "BernoulliNLL",
    "CategoricalNLL",
    "Conv2D",
    "Dense",
    "FamilyNLL",
    "GaussianNLL",
    "HeteroscedasticNLL",
    "LearnedNoise",
]


def __getattr__(name: str) -> object:
    if name in __all__:
        keras_backend.keras_for(f"tfbayes.layers.{name}")
    raise AttributeError(f"module 'tfbayes.layers' has no attribute {name!r}")
