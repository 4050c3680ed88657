"""What Keras keeps private of its models and their training loop."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras.src.backend import compute_output_spec
from keras.src.models.functional import Functional
from keras.src.models.model import functional_init_arguments
from keras.src.saving.object_registration import GLOBAL_CUSTOM_NAMES
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.utils.io_utils import ask_to_proceed_with_overwrite

__all__ = [
    "DataAdapter",
    "Functional",
    "ask_to_proceed_with_overwrite",
    "compute_output_spec",
    "functional_init_arguments",
    "get_data_adapter",
    "train_validation_split",
]


class HookedModel(keras.Model):
    """Passes the private methods that Keras calls on a model to a subclass's `_on_*` methods."""

    @staticmethod
    def _check_hooks() -> None:
        """Without the third hook, that of `jit_compile="auto"`, a model only loses speed."""
        hooks = (Functional, "_convert_inputs_to_tensors"), (keras.Model, "_maybe_symbolic_build")
        if lost := [name for owner, name in hooks if not hasattr(owner, name)]:
            raise RuntimeError(
                f"Keras {keras.__version__} has no {lost[0]}, which tf_embag.Model needs. Upgrade "
                "tf_embag, install an earlier Keras, or use keras.Model."
            )

    def _convert_inputs_to_tensors(self, flat_inputs: list[Any]) -> list[Any]:
        return super()._convert_inputs_to_tensors(self._on_inputs(flat_inputs))

    def _resolve_auto_jit_compile(self) -> bool:
        return self._on_auto_jit(super()._resolve_auto_jit_compile())

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras's own averages the replicas' batches, which only dense numbers allow."""
        self._on_data(iterator.data_adapter if data_batch is None else data_batch)


def match_inputs(model: keras.Model, x: Any) -> list[Any]:
    """What a functional model gives each of its `Input`s when it is called on `x`."""
    return model._standardize_inputs(x)


def has_strategy(model: keras.Model) -> bool:
    return model._distribute_strategy is not None or tf.distribute.has_strategy()


def is_unbuilt(model: keras.Model) -> bool:
    """Whether a layer has yet to make its variables."""
    return not all(layer.built for layer in model._flatten_layers())


def loss_is_unbuilt(model: keras.Model) -> bool:
    return model._compile_loss is not None and not model._compile_loss.built


def metrics_are_unbuilt(model: keras.Model) -> bool:
    return model._compile_metrics is not None and not model._compile_metrics.built


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
    return model._compute_loss(x, y, y_pred, sample_weight, training=False)


def loss_is_a_mean(model: keras.Model) -> bool:
    """Whether each compiled loss, which must be built, averages over the batch."""
    losses = [] if model._compile_loss is None else model._compile_loss._flat_losses
    return all(one.loss.reduction not in ("sum", "none", None) for one in losses)


def restored_epoch(model: keras.Model) -> int:
    """The epoch that `BackupAndRestore` has told `fit` to go on from."""
    return model._initial_epoch or 0


def save_as(twin: type, original: type) -> None:
    """Has files name `original` as the class of `twin`'s objects."""
    GLOBAL_CUSTOM_NAMES[twin] = keras.saving.get_registered_name(original)
