"""Code that only opens the files of earlier releases."""

from tf_embag.compat import checkpoints, pickles  # noqa: F401
