"""The module names and attributes that the pickles of earlier releases need."""

import sys
import types
from typing import Any

from tf_embag.backends import options
from tf_embag.keys import settings
from tf_embag.tables.table import Table


class _TableWithoutKeys:
    """Pickle makes a `Table` of release 0.1.0 through this, and then sets what that one had."""

    def __new__(cls) -> Any:
        table = object.__new__(Table)
        vars(table).update(keys=None, _padding_key=None)
        return table


Table.placement = "device"  # for the tables of releases 0.1.0 and 0.2.0, which have none

_table = types.ModuleType("tf_embag.table")
vars(_table).update(Table=_TableWithoutKeys)
sys.modules.update(
    {"tf_embag.options": options, "tf_embag.table": _table, "tf_embag.tables.keys": settings}
)
