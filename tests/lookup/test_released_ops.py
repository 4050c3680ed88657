"""SavedModels hold the released ops, so each may only gain what a stored graph can do without."""

from pathlib import Path

import pytest
from google.protobuf import text_format
from tensorflow.core.framework.op_def_pb2 import OpDef, OpList
from tensorflow.python.framework import op_def_registry

RELEASED = text_format.Parse(Path(__file__).with_name("released_ops.pbtxt").read_text(), OpList())


@pytest.mark.native
@pytest.mark.parametrize("released", RELEASED.op, ids=lambda op: op.name)
def test_a_released_op_only_gains_attributes_with_defaults_and_lists_that_are_empty(released):
    now = OpDef()
    now.CopyFrom(op_def_registry.get(released.name))
    added = {attr.name: attr for attr in now.attr if attr.name not in names(released.attr)}
    assert all(attr.HasField("default_value") for attr in added.values())
    empty = {
        name
        for name, attr in added.items()
        if attr.default_value.i == 0 and not attr.default_value.list.type
    }
    for arguments in (now.input_arg, now.output_arg):
        for one in [x for x in arguments if {x.number_attr, x.type_list_attr} & empty]:
            arguments.remove(one)
    for attr in added.values():
        now.attr.remove(attr)
    # A list of types may allow more of them.
    for attr, earlier in zip(now.attr, released.attr, strict=True):
        if set(attr.allowed_values.list.type) > set(earlier.allowed_values.list.type):
            attr.allowed_values.CopyFrom(earlier.allowed_values)
    assert now == released


def names(parts):
    return {part.name for part in parts}
