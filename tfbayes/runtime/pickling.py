"""Pickling of models and results, as joblib and multiprocessing do it."""

import io
import pickle
import sys
import weakref
from typing import Any, NoReturn, TypeVar

import cloudpickle
import numpy as np
import tensorflow as tf

from tfbayes.errors import ModelError

Kind = TypeVar("Kind")


class Picklable:
    """Pickled with the functions that it holds, lambdas too, but without its compiled programs."""

    def __reduce__(self) -> tuple:
        _Pickler(buffer := io.BytesIO()).dump(vars(self))
        return _unpickled, (type(self), buffer.getvalue())


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # The library tells its constants, such as families, by identity. So they go by name.
        modules = [each for name, each in [*sys.modules.items()] if name.startswith("tfbayes.")]
        named = ((k, name, v) for k in modules for name, v in vars(k).items() if name.isupper())
        self._constants = {id(value): (module, name) for module, name, value in named}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._constants:
            return getattr, self._constants[id(value)]
        if isinstance(value, tf.data.Dataset):
            return _LostDataset, ()
        if isinstance(value, weakref.WeakKeyDictionary):  # The cache of a `singledispatch`.
            return weakref.WeakKeyDictionary, ()
        if isinstance(value, tf.Module) and type(value).__new__ is not object.__new__:
            return object.__new__, (type(value),), vars(value)  # TFP's own needs all the arguments.
        if tf.is_symbolic_tensor(value):  # In a distribution that was traced to learn its kind.
            shape = [1 if size is None else size for size in value.shape]
            return tf.constant, (np.ones(shape, value.dtype.as_numpy_dtype),)
        return super().reducer_override(value)


class _LostDataset:
    def __reduce__(self) -> tuple:
        return _LostDataset, ()

    def __getattr__(self, name: str) -> NoReturn:
        raise ModelError(
            "This needs the model's dataset, which cannot be pickled. Save the result, and load it "
            "with a model that is made from the dataset in this process."
        )


def _unpickled(kind: type[Kind], attributes: bytes) -> Kind:
    made = object.__new__(kind)
    vars(made).update(pickle.loads(attributes))
    return made
