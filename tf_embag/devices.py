"""What a `device_ordinal` names."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag.options import check_integer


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
    for kind in ("TPU", "GPU", "CPU"):
        devices = [device.name for device in tf.config.list_logical_devices(kind)]
        if devices:
            break
    if ordinal >= len(devices):
        raise ValueError(
            f"device_ordinal={ordinal} names no device. Use -1, or the number of one of: "
            f"{', '.join(devices)}."
        )
    return devices[ordinal]
