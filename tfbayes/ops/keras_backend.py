"""Importing Keras where it is used, since most of tfbayes works whatever Keras runs on."""

from types import ModuleType

from tfbayes.errors import ModelError


def is_on_tensorflow() -> bool:
    try:
        import keras
    except ImportError:  # Its chosen backend is not installed.
        return False
    return keras.backend.backend() == "tensorflow"


def keras_for(feature: str) -> ModuleType:
    """Import `keras`, or raise if it runs on another backend. `feature` is named in the error."""
    if not is_on_tensorflow():
        raise ModelError(
            f"{feature} needs Keras to run on TensorFlow, but it is set to another backend. Set "
            "KERAS_BACKEND=tensorflow before Keras or tfbayes is imported."
        )
    import keras

    return keras
