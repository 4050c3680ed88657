"""A native export in a program that has no Python."""

import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import parse_saved_model

import tf_embag


@pytest.mark.slow
@pytest.mark.native
def test_a_c_program_loads_the_op_library_and_answers(tmp_path):
    ids = keras.Input([None], dtype="int64", ragged=True, name="ids")
    model = keras.Model(ids, keras.layers.Dense(2)(tf_embag.layers.EmbeddingBag(10, 4)(ids)))
    tf_embag.export(model, tmp_path / "model")
    (graph,) = parse_saved_model(str(tmp_path / "model")).meta_graphs
    functions = graph.graph_def.library.function
    assert any(node.op.startswith("Embag") for one in functions for node in one.node_def)
    signature = graph.signature_def["serving_default"]
    tensors = [signature.inputs["ids_values"], signature.inputs["ids_row_splits"]]
    names = [one.name.removesuffix(":0") for one in [*tensors, *signature.outputs.values()]]

    program, folder = tmp_path / "answer", tf.sysconfig.get_lib()
    flags = [f"-I{tf.sysconfig.get_include()}", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    flags += ["-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"]
    subprocess.check_call(["cc", Path(__file__).with_name("answer_in_c.c"), "-o", program, *flags])
    library = Path(tf_embag.__file__).with_name("_embag_ops.so")
    printed = subprocess.check_output([program, library, tmp_path / "model", *names])

    expected = model(tf.ragged.constant([[3, 7], [], [9]], tf.int64))
    np.testing.assert_allclose(np.float32(printed.split()), np.ravel(expected), rtol=1e-5)
