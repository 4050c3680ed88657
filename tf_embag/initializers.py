"""`TensorBuilder`: a value that says how to make a variable."""

import copy
import dataclasses
import math
import numbers
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import initializers as _keras

__all__ = ["TensorBuilder"]

FORMAT_VERSION = 1
_KINDS = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128)
CONSTANT = (_keras.Zeros, _keras.Ones, _keras.Constant)
INDEPENDENT = (
    _keras.RandomNormal,
    _keras.TruncatedNormal,
    _keras.RandomUniform,
    _keras.VarianceScaling,
)
# Under this many elements, an eager copy costs less than tracing a graph, about 20 ms.
_LARGE = 2**20


@dataclasses.dataclass(frozen=True)
class _Options:
    """The fields have the names of the methods that set them."""

    gain: float = 1.0
    fan_in: float | None = None
    fan_out: float | None = None
    seed: int | None = None
    requires_grad: bool = True
    kind: str = "float32"
    device: str = "/device:CPU:0"


class _SeedTensor(keras.random.SeedGenerator):
    """Hands a tensor to Keras, which takes only an integer or a generator for a seed."""

    def __init__(self, seed: tf.Tensor) -> None:
        self._tensor = seed  # The base class would make a variable.

    def next(self, ordered: bool = True) -> tf.Tensor:
        return self._tensor


@keras.saving.register_keras_serializable(package="tf_embag")
class TensorBuilder(_keras.Initializer):
    """An immutable, hashable recipe for a variable, which is also a Keras initializer.

    Each option method returns a new builder, in which that option is replaced.

    Args:
        initializer: a Keras initializer, its name, or a function of `(shape, dtype)`.
        shape: the variable's shape.

    Example:

    >>> builder = TensorBuilder("lecun_normal", (1000, 16)).fan_in(16).gain(0.5).seed(1)
    >>> builder
    TensorBuilder(LecunNormal(), (1000, 16)).gain(0.5).fan_in(16).seed(1)
    >>> builder.build().shape
    TensorShape([1000, 16])
    """

    _initializer: Any
    _shape: tuple[int, ...]
    _options: _Options

    def __init__(self, initializer: Any, shape: Iterable[int]) -> None:
        resolved = _keras.get(initializer)
        if resolved is None or isinstance(resolved, TensorBuilder):
            raise TypeError(
                '`initializer` must be a Keras initializer or its name, such as "he_normal". '
                f"Received: {initializer!r}"
            )
        # A copy, so that a later change to the caller's object does not change this value.
        own = copy.copy(resolved) if _has_config(resolved) else resolved
        self.__dict__.update(_initializer=own, _shape=_checked_shape(shape), _options=_Options())

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def gain(self, gain: float) -> "TensorBuilder":
        """Multiplies the standard deviation. The mean stays, and so do constants."""
        if _checked_number("gain", gain) < 0:
            raise ValueError(f"`gain` must not be negative. Received: {gain}")
        return self._with(gain=float(gain))

    def fan_in(self, fan_in: float | None) -> "TensorBuilder":
        """Overrides the fan-in of Glorot, He, LeCun or `VarianceScaling`; others have none."""
        return self._with(fan_in=_checked_fan("fan_in", fan_in))

    def fan_out(self, fan_out: float | None) -> "TensorBuilder":
        """Overrides the fan-out of Glorot or `VarianceScaling`; others have none."""
        return self._with(fan_out=_checked_fan("fan_out", fan_out))

    def seed(self, seed: int | None) -> "TensorBuilder":
        """Makes every draw the same. Without any seed, every draw is new."""
        if seed is None:
            return self._with(seed=None)
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
            raise TypeError(f"`seed` must be an integer. Received: {seed!r}")
        if not 0 <= int(seed) < 2**63:
            raise ValueError(f"`seed` must be from 0 to 2**63 - 1. Received: {seed}")
        if not hasattr(self._initializer, "seed") and not _is_built_in(self._initializer):
            raise ValueError(
                f"{self._initializer!r} has no `seed` attribute to set: seed it yourself."
            )
        return self._with(seed=int(seed))

    def requires_grad(self, requires_grad: bool = True) -> "TensorBuilder":
        """Sets whether `build` makes a trainable variable, as it does by default."""
        if requires_grad not in (True, False):
            raise TypeError(f"`requires_grad` must be True or False. Received: {requires_grad!r}")
        return self._with(requires_grad=bool(requires_grad))

    def kind(self, kind: Any) -> "TensorBuilder":
        """Sets the dtype: a float or complex one, float32 by default."""
        return self._with(kind=_checked_kind(kind).name)

    def device(self, device: str | tf.config.LogicalDevice) -> "TensorBuilder":
        """Sets where `build` puts the variable, such as `"GPU:1"`. The default is the CPU."""
        name = device.name if isinstance(device, tf.config.LogicalDevice) else device
        return self._with(device=_checked_device(name))

    def build(self, name: str | None = None) -> tf.Variable:
        """Returns a new `tf.Variable`."""
        wanted = tf.DeviceSpec.from_string(self._options.device)
        present = [tf.DeviceSpec.from_string(d.name) for d in tf.config.list_logical_devices()]
        # TensorFlow would silently use another device.
        if not any(_matches(wanted, device) for device in present):
            raise ValueError(
                f"There is no device {self._options.device}. Choose one of "
                f"{[device.to_string() for device in present]}."
            )
        with tf.device(self._options.device):
            return tf.Variable(self, trainable=self._options.requires_grad, name=name)

    def __call__(self, shape: Sequence[int] | None = None, dtype: Any = None) -> tf.Tensor:
        """Returns initial values, as a Keras initializer does.

        Args:
            shape: the builder's shape, or that of a shard with fewer rows, which is drawn with the
                whole table's fans.
            dtype: replaces the builder's `kind`. A layer passes its own.
        """
        wanted = self._shape if shape is None else _checked_shape(shape)
        is_shard = (
            len(wanted) == len(self._shape)
            and wanted[1:] == self._shape[1:]
            and wanted < self._shape
            and not isinstance(self._initializer, _keras.Orthogonal | _keras.Identity)
        )
        if wanted != self._shape and not is_shard:
            raise ValueError(
                f"{self!r} was asked for shape {wanted}. Give the builder the weight's shape. "
                "(Shards may have fewer rows, unless the initializer is orthogonal or identity.)"
            )
        kind = _checked_kind(self._options.kind if dtype is None else dtype)
        initializer = self._seeded_initializer()
        if not isinstance(initializer, INDEPENDENT):
            return self._draw_other(initializer, wanted, kind)
        if math.prod(wanted) < _LARGE or not _is_built_in(initializer):
            return self._draw_independent(initializer, wanted, kind)
        return self._draw_in_place(copy.copy(initializer), wanted, kind)

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "initializer": _keras.serialize(self._initializer),
            "shape": list(self._shape),
            "options": dataclasses.asdict(self._options),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TensorBuilder":
        if config.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"This TensorBuilder was saved in format version {config.get('format_version')!r}, "
                f"and this release reads version {FORMAT_VERSION}. Upgrade tf_embag."
            )
        builder = cls(_keras.deserialize(config["initializer"]), config["shape"])
        for field in dataclasses.fields(_Options):
            builder = getattr(builder, field.name)(config["options"][field.name])
        return builder

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, TensorBuilder) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        changed = "".join(
            f".{name}({value!r})"
            for name, value in dataclasses.asdict(self._options).items()
            if value != getattr(_Options, name)
        )
        return f"TensorBuilder({_describe(self._initializer)}, {self._shape}){changed}"

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A TensorBuilder is immutable: its methods return a changed copy.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def _with(self, **changes: Any) -> "TensorBuilder":
        builder = copy.copy(self)
        builder.__dict__["_options"] = dataclasses.replace(self._options, **changes)
        return builder

    def _key(self) -> Hashable:
        initializer = self._initializer
        if _has_config(initializer):
            initializer = type(initializer), _frozen(_keras.serialize(initializer)["config"])
        return initializer, self._shape, self._options

    def _seeded_initializer(self) -> Any:
        seed = self._options.seed
        if seed is None and _has_config(self._initializer):
            # Keras fixes a missing seed for good, which would give equal tables equal values.
            is_unseeded = self._initializer.get_config().get("seed", 0) is None
            seed = random.randrange(2**31) if is_unseeded else None
        if seed is None:
            return self._initializer
        initializer = copy.copy(self._initializer)
        initializer.seed = seed
        return initializer

    def _draw_other(self, initializer: Any, shape: tuple[int, ...], kind: tf.DType) -> tf.Tensor:
        if type(initializer) is _keras.Constant:
            # Keras multiplies a whole tensor of ones by the value.
            return tf.broadcast_to(initializer((), dtype=kind.name), shape)
        if kind.is_complex and isinstance(initializer, _keras.Orthogonal):
            values = _unitary(initializer, shape, kind)
        elif kind.size == 2 and isinstance(initializer, _keras.Orthogonal):
            values = tf.cast(initializer(shape, dtype="float32"), kind)  # QR has no half kernel.
        else:
            values = tf.convert_to_tensor(initializer(shape, dtype=kind.name), kind)
        if self._options.gain == 1 or isinstance(initializer, CONSTANT):
            return values
        return values * self._options.gain

    def _draw_in_place(self, initializer: Any, shape: tuple[int, ...], kind: tf.DType) -> tf.Tensor:
        """Draws in a graph, where scaling and shifting reuse a buffer that eager ops would copy."""

        # The seed is an argument, or the graph would be folded into a constant: a second copy.
        @tf.function(autograph=False)
        def draw(seed: tf.Tensor) -> tf.Tensor:
            initializer.seed = _SeedTensor(seed)
            return self._draw_independent(initializer, shape, kind)

        seed = initializer.seed
        is_generator = isinstance(seed, keras.random.SeedGenerator)
        seed = seed.next() if is_generator else tf.constant([seed, 0], tf.int64)
        # A concrete function, as a new `tf.function` for each table would warn of retracing.
        return draw.get_concrete_function(seed)(seed)

    def _draw_independent(
        self, initializer: Any, shape: tuple[int, ...], kind: tf.DType
    ) -> tf.Tensor:
        # A complex value is two real ones side by side, each with half of the variance.
        drawn = (*shape[:-1], 2 * math.prod(shape[-1:])) if kind.is_complex else shape
        factor = self._options.gain * (math.sqrt(0.5) if kind.is_complex else 1.0)
        if isinstance(initializer, _keras.VarianceScaling):
            fan = _fan(initializer, self._shape, self._options.fan_in, self._options.fan_out)
            initializer = copy.copy(initializer)
            initializer.scale *= _fan(initializer, drawn) / fan
        values = initializer(drawn, dtype=kind.real_dtype.name)
        if factor == 1 and not kind.is_complex:
            return values
        mean = _mean(initializer)
        values = (values - mean) * factor
        if kind.is_complex:
            return tf.bitcast(tf.reshape(values, (*shape, 2)) + [mean, 0.0], kind)  # noqa: RUF005
        return values + mean


def _fan(
    initializer: _keras.VarianceScaling,
    shape: tuple[int, ...],
    fan_in: float | None = None,
    fan_out: float | None = None,
) -> float:
    """Returns what Keras divides the initializer's scale by, with any overrides applied."""
    axes = getattr(initializer, "input_axes", None), getattr(initializer, "output_axes", None)
    if axes[0] is not None and axes[1] is not None:
        inputs, outputs = (math.prod(shape[axis] for axis in group or ()) for group in axes)
    elif len(shape) < 2:
        inputs = outputs = math.prod(shape)
    else:
        inputs, outputs = (math.prod(shape[:-2]) * size for size in shape[-2:])
    fan_in, fan_out = fan_in or inputs, fan_out or outputs
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    return max(1.0, fans[initializer.mode])


def _mean(initializer: Any) -> float:
    if isinstance(initializer, _keras.RandomUniform):
        return (initializer.minval + initializer.maxval) / 2
    return getattr(initializer, "mean", 0.0)


def _unitary(initializer: _keras.Orthogonal, shape: tuple[int, ...], kind: tf.DType) -> tf.Tensor:
    if len(shape) < 2:
        raise ValueError(f"An orthogonal tensor needs two axes or more. Received: shape {shape}")
    rows, columns = math.prod(shape[:-1]), shape[-1]
    tall = max(rows, columns), min(rows, columns), 2
    normal = keras.random.normal(tall, dtype=kind.real_dtype.name, seed=initializer.seed)
    q, r = tf.linalg.qr(tf.bitcast(normal, kind))
    q *= tf.sign(tf.linalg.diag_part(r))  # Undoes QR's choice of phases, which is not uniform.
    return initializer.gain * tf.reshape(q if rows >= columns else tf.transpose(q), shape)


def _is_built_in(initializer: Callable[..., Any]) -> bool:
    return type(initializer).__module__.startswith("keras.")


def _has_config(initializer: Any) -> bool:
    """Whether a config describes the initializer; the base class's empty one may not."""
    method = getattr(type(initializer), "get_config", _keras.Initializer.get_config)
    return _is_built_in(initializer) or method is not _keras.Initializer.get_config


def _describe(initializer: Any) -> str:
    if not _has_config(initializer):
        return getattr(initializer, "__name__", repr(initializer))
    config = initializer.get_config()
    arguments = (f"{name}={value!r}" for name, value in config.items() if value is not None)
    return f"{type(initializer).__name__}({', '.join(arguments)})"


def _frozen(config: Any) -> Hashable:
    if isinstance(config, dict):
        return frozenset((key, _frozen(value)) for key, value in config.items())
    return tuple(map(_frozen, config)) if isinstance(config, list | tuple) else config


def _matches(wanted: tf.DeviceSpec, device: tf.DeviceSpec) -> bool:
    parts = ("job", "task", "device_type", "device_index")
    pairs = ((getattr(wanted, part), getattr(device, part)) for part in parts)
    return all(None in pair or pair[0] == pair[1] for pair in pairs)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (None,)
    if not all(isinstance(size, numbers.Integral) for size in sizes):
        raise TypeError(f"`shape` must be a sequence of integers. Received: {shape!r}")
    if any(size < 0 for size in sizes):
        raise ValueError(f"`shape` must have no negative size. Received: {shape!r}")
    return tuple(map(int, sizes))


def _checked_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number. Received: {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite. Received: {value}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _checked_fan(name: str, fan: Any) -> float | None:
    if fan is None:
        return None
    if _checked_number(name, fan) < 1:
        raise ValueError(f"`{name}` must be at least 1. Received: {fan}")
    return _checked_number(name, fan)


def _checked_kind(kind: Any) -> tf.DType:
    try:
        dtype = tf.as_dtype(kind)
    except TypeError:
        dtype = None
    if dtype not in _KINDS:
        raise ValueError(
            f"`kind` must be a float or complex type: one of {[k.name for k in _KINDS]}. "
            f"Received: {kind!r}"
        )
    return dtype


def _checked_device(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f'`device` must be a name such as "CPU" or "GPU:1". Received: {name!r}')
    try:
        spec = tf.DeviceSpec.from_string(name)
    except ValueError:
        spec = tf.DeviceSpec()
    if spec.device_type is None:
        raise ValueError(f'`device` must be a name such as "CPU" or "GPU:1". Received: {name!r}')
    return spec.replace(device_index=spec.device_index or 0).to_string()
