"""The module names under which the pickles of earlier releases look for their classes."""

import sys

from tf_embag.backends import options
from tf_embag.keys import settings
from tf_embag.tables import table

sys.modules.update(
    {"tf_embag.options": options, "tf_embag.table": table, "tf_embag.tables.keys": settings}
)
