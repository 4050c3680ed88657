"""A program may end in the middle of a pass, while the next block is being read."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# A module of its own, or the reading thread would keep the program's iterator from being freed.
SLOW_READS = """
import time
from tf_embag.data import records

def slowly(*arguments, take=records.Records.take):
    for _ in range(400):
        time.sleep(0.01)
    return take(*arguments)

records.Records.take = slowly
"""
PROGRAM = """
import keras, slow_reads, tf_embag
batches = tf_embag.dataset("rows.parquet", 4, label="label", shuffle=True, buffer_rows=400)
"""
ENDINGS = {
    "an iterator": "iterator = iter(batches); next(iterator)",
    "a fit that is stopped": """
class Stop(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = True

def train():
    ids = keras.Input((None,), dtype="int64", ragged=True, name="ids")
    model = keras.Model({"ids": ids}, tf_embag.layers.EmbeddingBag(10, 1)(ids))
    model.compile(tf_embag.optimizers.SGD(), "mse")
    model.fit(batches, shuffle=False, verbose=0, callbacks=[Stop()])

train()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_exits_while_a_file_is_being_read(tmp_path, ending):
    rows = pa.table({"ids": [[1, 2]] * 4000, "label": [1.0] * 4000})
    pq.write_table(rows, tmp_path / "rows.parquet")
    (tmp_path / "slow_reads.py").write_text(SLOW_READS)
    command = [sys.executable, "-c", PROGRAM + ENDINGS[ending]]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
