"""The model class: what it overrides of `keras.Model`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, cast

import keras
import tensorflow as tf

from tf_embag._internals import keras_trainer
from tf_embag.exporting.export import export
from tf_embag.layers import compilation
from tf_embag.training import files, inputs, memory, replicas, workers
from tf_embag.training.batches import Batch, BatchAdapter, SpreadAdapter
from tf_embag.training.servers import ServerSteps
from tf_embag.training.steps import Steps

_EXPORT_FORMATS = {"tf_saved_model": "saved_model", "litert": "litert", "onnx": "onnx"}


@keras.saving.register_keras_serializable(package="tf_embag")
class Model(keras_trainer.HookedModel):
    """A `keras.Model` whose `fit`, `evaluate` and `predict` suit models with many id features.

    Use it as you would use `keras.Model`: call it with inputs and outputs, or subclass it. On one
    device it gives the same results, but it unpacks each batch inside the step's graph and keeps
    the step's temporary memory for the next step, so named inputs cost no more than a joined batch.

    ```python
    inputs = {"history": keras.Input((None,), dtype="int64", ragged=True, name="history")}
    vectors = tf_embag.layers.EmbeddingBag(10_000, 16)(inputs["history"])
    model = tf_embag.Model(inputs, keras.layers.Dense(1)(vectors))
    model.compile(tf_embag.optimizers.Adagrad(), "mse")
    model.fit(dataset)
    ```

    Under a `tf.distribute` strategy, `fit`, `evaluate` and `predict` take an ordinary dataset of
    dense, ragged, sparse and string inputs, and only the chief writes files. For XLA and TPUs it
    pads ragged and sparse inputs itself.

    It raises an error where Keras would silently change an input: for sparse ids at a dense
    `Input`, and for integers that the `Input`'s type cannot hold. If the process is killed during
    `save` or `save_weights`, the earlier file stays whole.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._check_hooks()
        is_functional = keras_trainer.functional_init_arguments(args, kwargs)
        if is_functional and not isinstance(self, keras_trainer.Functional):
            # Keras would change this class's own bases, after which it could not be subclassed.
            object.__setattr__(self, "__class__", _functional_twin(cast(Any, type(self))))
        super().__init__(*args, **kwargs)
        self._call_spec = _CallSpec()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "_call_spec") and not isinstance(self, keras_trainer.Functional):
            self._call_spec.note(args)
        return super().__call__(*args, **kwargs)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Trains the model. It takes the arguments of `keras.Model.fit`."""
        given = _by_name(super().fit, args, kwargs)
        data = [given.pop(name) for name in ("x", "y", "sample_weight")]
        validation, split = given.pop("validation_data"), given.pop("validation_split")
        if split and validation is None:
            data, validation = keras_trainer.train_validation_split(tuple(data), split)
        how = {name: given[name] for name in ("batch_size", "steps_per_epoch", "shuffle")}
        adapter = self._adapter_for(*data, **how, class_weight=given.pop("class_weight"))
        if validation is not None:
            validation = self._adapter_for(
                *keras.utils.unpack_x_y_sample_weight(validation),
                batch_size=given["validation_batch_size"] or given["batch_size"],
                steps_per_epoch=given["validation_steps"],
            )
        if team := workers.of(self.distribute_strategy):
            given["callbacks"] = workers.callbacks_for(team, given["callbacks"])
        with self._running():
            return super().fit(adapter, validation_data=validation, **given | {"shuffle": False})

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the loss and the metrics. It takes the arguments of `keras.Model.evaluate`."""
        given = _by_name(super().evaluate, args, kwargs)
        data = [given.pop(name) for name in ("x", "y", "sample_weight")]
        adapter = self._adapter_for(
            *data, batch_size=given["batch_size"], steps_per_epoch=given["steps"]
        )
        with self._running():
            return super().evaluate(adapter, **given)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the outputs. It takes the arguments of `keras.Model.predict`."""
        given = _by_name(super().predict, args, kwargs)
        x = given.pop("x")
        adapter = self._adapter_for(
            x, batch_size=given["batch_size"], steps_per_epoch=given["steps"]
        )
        self._on_data(adapter)
        with self._running():
            return super().predict(adapter, **given)

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the model's files. Of several workers, only one does."""
        return workers.writes_files(self)

    def make_train_function(self, force: bool = False) -> Any:
        if self.train_function is None or force:
            super().make_train_function(force)
            self.train_function: Any = self._steps("train", self.train_function)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        if self.test_function is None or force:
            super().make_test_function(force)
            self.test_function: Any = self._steps("test", self.test_function)
        return self.test_function

    def make_predict_function(self, force: bool = False) -> Any:
        if self.predict_function is None or force:
            super().make_predict_function(force)
            self.predict_function: Any = self._steps("predict", self.predict_function)
        return self.predict_function

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        try:
            loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        except (AttributeError, TypeError, ValueError) as error:
            if y is not None or not self.loss:  # a loss of the user's own may need no labels
                raise
            raise ValueError(
                f"The loss of model '{self.name}' failed on a batch without labels. Name their "
                "column, as in tf_embag.dataset(..., label='clicked'), or pass y."
            ) from error
        return replicas.weighed_by_share(self, loss)

    def get_metrics_result(self) -> dict[str, Any]:
        if tf.executing_eagerly():  # Keras asks for them at the end of an epoch
            self._wait()
        return super().get_metrics_result()

    def save(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        """Does what `keras.Model.save` does, but replaces a file only once the new one is whole."""
        save = super().save
        self._save(filepath, overwrite, lambda to: save(to, overwrite, *args, **kwargs))

    def save_weights(
        self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Does what `keras.Model.save_weights` does, as safely as `save`."""
        save = super().save_weights
        self._save(filepath, overwrite, lambda to: save(to, overwrite, *args, **kwargs))

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Does what `keras.Model.export` does, if all the inputs are dense.

        Keras cannot export ragged or sparse inputs, so such a model goes to `tf_embag.export`,
        which also gets the other keyword arguments.
        """
        if not self.is_chief:
            return
        signature = input_signature or self._call_spec.specs
        described = signature or getattr(self, "inputs", None)
        if described and not any(map(compilation.is_uneven, keras.tree.flatten(described))):
            super().export(filepath, format, verbose, input_signature, **kwargs)
        else:
            format = _EXPORT_FORMATS.get(format, format)
            export(self, filepath, format=format, input_signature=signature, **kwargs)

    def _on_inputs(self, given: list[Any]) -> list[Any]:
        return list(map(inputs.checked, given, self.inputs))

    def _on_auto_jit(self, keras_choice: bool) -> bool:
        return keras_choice and compilation.auto_may_choose_xla(self)

    def _on_data(self, data: Any) -> None:
        if not self._is_distributed:
            return  # the first step builds the model
        spec = data.element_spec if isinstance(data, BatchAdapter) else Batch.of(data).spec
        replicas.build(self, spec)
        replicas.refuse_scaled_loss(self)

    @property
    def _is_distributed(self) -> bool:
        return keras_trainer.has_strategy(self)

    def _steps(self, kind: str, keras_function: Any) -> Steps:
        if isinstance(self.distribute_strategy, tf.distribute.ParameterServerStrategy):
            return ServerSteps(self, kind, keras_function)
        runner = replicas.ReplicaSteps if self._is_distributed else Steps
        return runner(self, kind, keras_function)

    def _adapter_for(self, x: Any, y: Any = None, sample_weight: Any = None, **how: Any) -> Any:
        if isinstance(x, BatchAdapter):
            return x
        inputs.refuse_nameless_columns(self, x)
        if isinstance(x, tf.data.Dataset | tf.distribute.DistributedDataset):
            how["shuffle"] = False  # Keras would warn about its own default
        adapter = keras_trainer.get_data_adapter(x, y, sample_weight, **how)
        if isinstance(x, tf.distribute.DistributedDataset):
            return SpreadAdapter(adapter)
        team = workers.of(self.distribute_strategy)
        return workers.WorkerAdapter(adapter, team) if team else BatchAdapter(adapter)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with memory.kept_between_steps():
            try:
                yield
            finally:
                self._wait()

    def _wait(self) -> None:
        for steps in (self.train_function, self.test_function):
            if isinstance(steps, Steps):
                steps.wait()

    def _save(self, filepath: Any, overwrite: bool, save: Any) -> None:
        self._wait()
        if self.is_chief:
            files.save_whole(filepath, overwrite, save)


class _CallSpec:
    """The types of a subclassed model's arguments, of which Keras keeps only the shapes."""

    specs: list[Any] | None = None

    def note(self, args: tuple[Any, ...]) -> None:
        if self.specs is None and args and all(map(tf.is_tensor, tf.nest.flatten(args))):
            self.specs = tf.nest.map_structure(
                lambda x: inputs.of_any_size(tf.type_spec_from_value(x)), list(args)
            )


@functools.cache
def _functional_twin(cls: Any) -> type:
    """A functional subclass that passes for `cls` in files."""

    def reduce(model: Model) -> Any:
        load, *rest = cls.__reduce__(model)
        is_of_twin = getattr(load, "__self__", None) is twin  # which pickle could not find by name
        return getattr(cls, load.__name__) if is_of_twin else load, *rest

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    twin = type(cls.__name__, (cls, keras_trainer.Functional), names | {"__reduce__": reduce})
    keras_trainer.save_as(twin, cls)
    return twin


def _by_name(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call, with the defaults of the Keras that is installed."""
    bound = inspect.signature(method).bind(*args, **kwargs)
    bound.apply_defaults()
    others = bound.arguments.pop("kwargs", {})
    return bound.arguments | others
