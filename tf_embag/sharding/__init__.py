"""Tables whose rows lie on parameter servers, whole or in shards."""

from tf_embag.sharding.initial_values import row_drawer
from tf_embag.sharding.lookup import pool, split_ids
from tf_embag.sharding.shards import beside, is_served, place, server_of, shards_of
from tf_embag.sharding.weights import (
    add_weights,
    assign,
    join_shards,
    regularize_and_constrain,
    zero_row,
)

__all__ = [
    "add_weights",
    "assign",
    "beside",
    "is_served",
    "join_shards",
    "place",
    "pool",
    "regularize_and_constrain",
    "row_drawer",
    "server_of",
    "shards_of",
    "split_ids",
    "zero_row",
]
