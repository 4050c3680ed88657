"""Where ops run: beside a table, or on the device that a `device_ordinal` names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_embag._arguments import check_integer
from tf_embag._internals import keras_weights, tf_tpu
from tf_embag.distribute import shards


def host_of(value: Any) -> str | None:
    """The device of a variable or gradient that is on the CPU of a machine with a GPU."""
    value = keras_weights.unwrap(value)
    device = value.device if tf.is_tensor(value) else ""  # a gradient may be an array
    on_cpu = tf.DeviceSpec.from_string(device).device_type == "CPU"
    return device if on_cpu and tf.config.get_visible_devices("GPU") else None


def on_host_of(value: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps ops beside such a value. TensorFlow would copy all of it to the GPU to run them."""
    return _on(host_of(value))


def home_of(value: Any) -> str | None:
    """The server or the host of a value whose ops would otherwise run somewhere else."""
    return shards.server_of(value) or host_of(value)


def beside(value: Any) -> contextlib.AbstractContextManager[Any]:
    return _on(home_of(value))


def _on(device: str | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device is None else tf.device(device)


def check_ordinal(ordinal: Any) -> int:
    ordinal = check_integer("device_ordinal", ordinal)
    if ordinal < -1:
        raise ValueError(f"device_ordinal must be -1 or a device's number; got {ordinal}.")
    return ordinal


def place(outputs: list[Any], ordinal: int) -> list[Any]:
    """Moves the outputs to the local task's device `ordinal`; -1 leaves them with the caller."""
    if ordinal == -1:
        return outputs
    with tf.device(local_device(ordinal)):
        return [tf.identity(output) for output in outputs]


def local_device(ordinal: int) -> str:
    """The name of the local task's TPU core, else GPU, else logical CPU of that number."""
    if tf_tpu.tpu_step()[0] is not None:
        raise ValueError(
            f"device_ordinal={ordinal} is used within TPUStrategy.run, where one program serves "
            "every core. Use -1, which means the replica's own core."
        )
    with tf.init_scope():
        task = _task(tf.identity(0.0).device)
    for kind in ("TPU", "GPU", "CPU"):
        names = [device.name for device in tf.config.list_logical_devices(kind)]
        if local := [name for name in names if _task(name) == task]:
            break
    return _numbered(local, ordinal)


def core_of(strategy: tf.distribute.TPUStrategy, ordinal: int) -> str:
    """The strategy's core of that number, on the host that `tf.device` names or else the first."""
    cores = strategy.extended.worker_devices
    here = _task(tf.no_op().device)
    task = here if here in map(_task, cores) else _task(cores[0])
    return _numbered((core for core in cores if _task(core) == task), ordinal)


def _numbered(names: Iterable[str], ordinal: int) -> str:
    devices = {tf.DeviceSpec.from_string(name).device_index: name for name in names}
    if ordinal not in devices:
        raise ValueError(
            f"device_ordinal={ordinal} names no device. Use -1, or the number of one of: "
            f"{', '.join(devices.values())}."
        )
    return devices[ordinal]


def _task(device: str) -> tuple[str, int]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.job or "localhost", spec.task or 0
