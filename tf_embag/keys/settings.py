"""How a table gives its rows to raw keys."""

from __future__ import annotations

import dataclasses
from typing import Any

from tf_embag._arguments import check_choice, check_count
from tf_embag.ids.limits import MAX_ROWS

_MOST_COUNTED = 2**16 - 1  # as in cc/core/key_counts.h


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keys:
    """Lets a table take strings and integers of any value, and gives each key a row of its own.

    Calls that train admit new keys, and all other calls only read. The table must be trained by
    an optimizer from `tf_embag.optimizers`.

    ```python
    keys = tf_embag.Keys(min_count=2, oov_buckets=10)
    layer = tf_embag.layers.EmbeddingBag(100_000, 32, keys=keys)
    layer(tf.ragged.constant([["alien", "heat"], ["heat"]]), training=True)
    len(layer.key_map)  # 1, since "alien" has been seen only once
    ```

    Args:
        min_count: How often training must see a key before it gets a row.
        evict: Whose row a new key takes in a full table: `"lru"` for a key that has long been
            idle, `"lfu"` for a rare one, or `None` for nobody's.
        oov_buckets: Keys without a row are hashed to this many shared, trainable rows, which count
            toward `input_dim`. With 0 such keys are left out, like padding.
    """

    min_count: int = 1
    evict: str | None = "lru"
    oov_buckets: int = 0

    def __post_init__(self) -> None:
        check_choice("evict", self.evict, ("lru", "lfu", None))
        for name, least, most in (("min_count", 1, _MOST_COUNTED), ("oov_buckets", 0, MAX_ROWS)):
            object.__setattr__(self, name, check_count(name, getattr(self, name), least, most))


def checked_keys(name: str, keys: Any, rows: int) -> Keys | str | None:
    """A table's `keys` argument, which a config holds as a dict."""
    keys = Keys(**keys) if isinstance(keys, dict) else keys
    if not isinstance(keys, Keys | None) and not (isinstance(keys, str) and keys == "hash"):
        raise ValueError(f'keys must be None, "hash" or a tf_embag.Keys(...); got {keys!r}.')
    if isinstance(keys, Keys) and keys.oov_buckets >= rows:
        raise ValueError(
            f"Table '{name}' has {rows} rows, and oov_buckets={keys.oov_buckets} leaves none for "
            "keys. The buckets count toward input_dim: raise it, or use fewer."
        )
    return keys
