"""Uses whichever tf_embag this Python finds, and fails unless it behaves as the arguments say.

python as_a_user.py native
python as_a_user.py portable "words of the one warning"
"""

import contextlib
import io
import re
import sys
import tempfile
import warnings
from pathlib import Path

import keras  # noqa: F401  (its warnings, and TensorFlow's, are not ours)
import numpy as np
import tensorflow as tf

README = Path(__file__).resolve().parents[2] / "README.md"
backend, *expected_warnings = sys.argv[1:]

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        import tf_embag
    assert len(caught) == len(expected_warnings), [str(warning.message) for warning in caught]
    assert not printed.getvalue()

    table = np.arange(12, dtype="float32").reshape(6, 2)
    pooled = tf_embag.embedding_bag(table, tf.ragged.constant([[1, 4], [], [5]]))
    np.testing.assert_array_equal(pooled, [[5, 6], [0, 0], [10, 11]])
    program = re.search(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)[1]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # it writes files
        if backend == "portable":  # only the op library admits keys
            with np.testing.assert_raises_regex(RuntimeError, "python -m tf_embag rebuild"):
                exec(program, {})
            program = program.replace("tf_embag.Keys()", '"hash"')
        exec(program, {})

ours = [str(w.message) for w in caught if "python -m tf_embag rebuild" in str(w.message)]
for words, message in zip(expected_warnings, ours, strict=True):
    assert words in message, message
assert tf_embag.runtime().backend == backend, tf_embag.runtime()
print(f"{tf_embag.__file__} runs {backend} on TensorFlow {tf.__version__}")
