"""Code that only opens the files of earlier releases."""

from tf_embag.compat import checkpoints, keras_files, pickles  # noqa: F401
