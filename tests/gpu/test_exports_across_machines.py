"""An export that was made with a GPU answers without one, and the other way round."""

import json
import subprocess
import sys

import exports
import numpy as np
import pytest
import tensorflow as tf
from simulated_gpu import crossings, environment, needs_gpus
from tensorflow.python.saved_model import registration

pytestmark = [needs_gpus(1), pytest.mark.slow]
every_export = pytest.mark.parametrize("name", exports.NAMES)
every_loader = pytest.mark.parametrize("loader", exports.LOADERS)


@pytest.fixture(scope="module")
def made_on(tmp_path_factory):
    folders = {machine: tmp_path_factory.mktemp(machine) for machine in ("cpu", "gpu")}
    exports.write(folders["gpu"])
    subprocess.check_call([sys.executable, exports.__file__, *folders.values()], env=environment(0))
    return folders


def assert_expected(answer, path):
    assert not isinstance(answer, str), answer
    np.testing.assert_allclose(answer, np.load(path / "expected.npy"), atol=1e-6)


@every_export
@every_loader
def test_an_export_from_a_gpu_answers_on_a_cpu(made_on, name, loader):
    answers = json.loads((made_on["cpu"] / "answers.json").read_text())
    assert_expected(answers[f"{name} {loader}"], made_on["gpu"] / name)


@every_export
@every_loader
def test_an_export_from_a_cpu_answers_on_a_gpu(made_on, name, loader):
    path = made_on["cpu"] / name
    assert_expected(exports.LOADERS[loader](path), path)


@every_export
@pytest.mark.parametrize("machine", ["cpu", "gpu"])
def test_a_request_copies_no_table_and_the_dense_layers_use_the_gpu(made_on, name, machine):
    loaded = tf.saved_model.load(str(made_on[machine] / name))
    serve, request = loaded.signatures["serving_default"], exports.request_for(name)
    with crossings() as sizes:
        answer = serve(x=request)["score"]
    assert max(sizes, default=0) < exports.ROWS
    assert_expected(answer.numpy(), made_on[machine] / name)
    assert all("GPU" in one.device for one in serve.variables if "kernel" in one.name)


@pytest.mark.parametrize("machine", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["host-portable", "keys-portable", "ids-default"])
def test_a_process_without_the_package_copies_no_table_either(made_on, name, machine, monkeypatch):
    monkeypatch.setattr(registration, "get_registered_class", lambda name: None)
    path = made_on[machine] / name
    # The manual asks for this scope around a native export.
    with tf.device("CPU" if (name, machine) == ("ids-default", "cpu") else None):
        loaded = tf.saved_model.load(str(path))
    with crossings() as sizes:
        answer = loaded.signatures["serving_default"](x=exports.request_for(name))["score"]
    assert max(sizes, default=0) < exports.ROWS
    assert_expected(answer.numpy(), path)
