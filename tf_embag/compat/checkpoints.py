"""What the checkpoints of release 0.1.0 hold, which later ones hold under other names."""

from typing import Any

from tf_embag import checkpoints
from tf_embag.tables.optimizer_state import by_position


def _optimizer_as_one_list(optimizer: Any) -> dict[str, list[list[Any]]]:
    return {} if optimizer is None else {"optimizer": by_position(optimizer)}


checkpoints.EARLIER_LAYOUTS.append(_optimizer_as_one_list)
