"""The row optimizers: each names its rule and passes on its settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_embag.optimizers.base import RowOptimizer
from tf_embag.tables.store import table_name_of

_register = keras.saving.register_keras_serializable(package="tf_embag")


def _given(names: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`. `kwargs` serves other versions of Keras."""
    own = {name: x for name, x in names.items() if name not in ("self", "kwargs", "__class__")}
    return own | names["kwargs"]


@_register
class SGD(RowOptimizer, keras.optimizers.SGD):
    """`keras.optimizers.SGD`, which for a sparse gradient moves only the touched rows.

    The momentum of a row that a batch does not use is neither applied nor decayed. Like every row
    optimizer, it takes Keras's arguments and these:

    Args:
        row_l2: Trains as if the loss also held `row_l2` times the squared norm of each table row
            that the step touches. It is added after clipping, and is not in the reported loss.
        seed: For the stochastic rounding of half-precision tables.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        row_l2: float = 0.0,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_given(locals()))

    def rule(self) -> tuple[str, Sequence[str]]:
        if not self.momentum:
            return "sgd", ()
        return "nesterov" if self.nesterov else "momentum", ["momentum"]

    def settings(self, rate: tf.Tensor) -> list[Any]:
        return [self.momentum] if self.momentum else []


@_register
class Adagrad(RowOptimizer, keras.optimizers.Adagrad):
    """`keras.optimizers.Adagrad`, which for a sparse gradient moves only the touched rows.

    It takes Keras's arguments, and `row_l2` and `seed` as they are described for `SGD`. The
    defaults are PyTorch's, because Keras's hardly move a table whose gradients are averaged over a
    large batch. `epsilon` is added under the square root, so 1e-20 stands for PyTorch's 1e-10.

    ```python
    model.compile(tf_embag.optimizers.Adagrad(0.05), "mse")
    ```
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-20,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        row_l2: float = 0.0,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_given(locals()))

    def rule(self) -> tuple[str, Sequence[str]]:
        return "adagrad", ["accumulator"]

    def settings(self, rate: tf.Tensor) -> list[Any]:
        return [self.epsilon]


@_register
class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row of a table, as in FBGEMM.

    For a row's gradient `g`: `h += mean(g²)`, then `w -= rate * g / (sqrt(h) + epsilon)`. The
    state is a vector, where Adagrad's is as large as the table. Dense layers get plain Adagrad.

    It takes the arguments of `Adagrad`. The default `epsilon` is 1e-10, as in PyTorch, because this
    rule adds it after taking the square root.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-10,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        row_l2: float = 0.0,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_given(locals()))

    def rule(self) -> tuple[str, Sequence[str]]:
        return "rowwise_adagrad", ["accumulator"]

    def dense_rule(self, variable: Any) -> str:
        return "adagrad" if table_name_of(variable) is None else "rowwise_adagrad"

    def slot_shape(self, variable: Any, name: str | None) -> tuple[int, ...]:
        by_row = name == "accumulator" and table_name_of(variable) is not None
        return tuple(variable.shape[:1] if by_row else variable.shape)


class _AdamRule(RowOptimizer):
    def rule(self) -> tuple[str, Sequence[str]]:
        if self.amsgrad:
            return "amsgrad", ["momentum", "velocity", "velocity_hat"]
        return "adam", ["momentum", "velocity"]

    def settings(self, rate: tf.Tensor) -> list[Any]:
        step = tf.cast(self.iterations + 1, rate.dtype)
        # As Keras casts them, so that float64 tables follow its dense rule too.
        beta_1, beta_2 = (keras.ops.cast(beta, rate.dtype) for beta in (self.beta_1, self.beta_2))
        alpha = rate * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
        return [alpha, 1 - self.beta_1, 1 - self.beta_2, self.epsilon]


@_register
class Adam(_AdamRule, keras.optimizers.Adam):
    """`keras.optimizers.Adam`, which for a sparse gradient moves only the touched rows.

    It takes Keras's arguments, and `row_l2` and `seed` as they are described for `SGD`. The
    bias correction follows the global step; an untouched row's moments do not decay.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        row_l2: float = 0.0,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_given(locals()))


@_register
class AdamW(_AdamRule, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`, which for a sparse gradient moves and decays only touched rows.

    It takes Keras's arguments, and `row_l2` and `seed` as they are described for `SGD`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        row_l2: float = 0.0,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_given(locals()))


@_register
class Ftrl(RowOptimizer, keras.optimizers.Ftrl):
    """`keras.optimizers.Ftrl`, which for a sparse gradient moves only the touched rows.

    It takes Keras's arguments, and `row_l2` and `seed` as they are described for `SGD`.

    By default it takes the steps of `Adagrad`: the rate is 0.01, and the accumulators start at
    1e-20. They start at Keras's 0.1 with `l2_shrinkage_regularization_strength`, or with a
    `learning_rate_power` below -0.5, where a smaller start would make the first steps huge.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float | None = None,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        row_l2: float = 0.0,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        if initial_accumulator_value is None:
            # Not zero, because the rule divides by it where a gradient is zero.
            initial_accumulator_value = 1e-20
            if l2_shrinkage_regularization_strength or learning_rate_power < -0.5:
                initial_accumulator_value = 0.1
        super().__init__(**_given(locals()))

    def rule(self) -> tuple[str, Sequence[str]]:
        return "ftrl", ["accumulator", "linear"]

    def settings(self, rate: tf.Tensor) -> list[Any]:
        return [
            -self.learning_rate_power,
            self.l1_regularization_strength,
            self.l2_regularization_strength + self.beta / (2.0 * rate),
            self.l2_shrinkage_regularization_strength,
        ]
