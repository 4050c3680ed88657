"""A log's files are whole or absent, and any other file is refused with the target unharmed."""

import json
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from tf_embag import ChangeLog, apply_changes, optimizers
from tf_embag.layers import EmbeddingBag


def built(rows=50):
    layer = EmbeddingBag(rows, 4, embeddings_initializer="zeros")
    layer.build()
    return layer


def add_one(layer, row):
    with tf.GradientTape() as tape:
        loss = -tf.reduce_sum(layer(np.array([[row], [row + 20]])))
    optimizers.SGD(1.0).apply(tape.gradient(loss, layer.weights), layer.weights)


def steps_in(layer):
    """Step n adds one to rows n and n + 20."""
    return np.flatnonzero(layer.weights[0].numpy()[:20, 0]).tolist()


def logged(folder, steps=3):
    layer = built()
    log, paths = ChangeLog(layer, folder), []
    for step in range(steps):
        add_one(layer, step)
        paths.append(pathlib.Path(log.save()))
    return log, paths


def test_a_file_is_numpy_arrays_and_json_without_pickle(tmp_path):
    _, paths = logged(tmp_path)
    with np.load(paths[1], allow_pickle=False) as arrays:
        header = json.loads(arrays["header.json"])
        (block,) = header["tables"]["embedding_bag"]["blocks"]
        assert (header["format"], header["version"], header["number"]) == ("tf_embag.changes", 1, 2)
        assert arrays[block["rows"]["member"]].tolist() == [1, 21]
        assert arrays[block["values"]["member"]].tolist() == [[1] * 4] * 2


def test_a_log_works_on_another_of_tensorflows_file_systems():
    logged("ram://logs/first")
    follower = built()
    assert apply_changes(follower, "ram://logs/first") == 3
    assert steps_in(follower) == [0, 1, 2]


@pytest.mark.slow
def test_a_file_cut_or_altered_anywhere_is_refused_or_harmless(tmp_path):
    _, (_, path, last) = logged(tmp_path)
    whole, follower = path.read_bytes(), built()
    last.unlink()
    cut = [whole[:size] for size in range(0, len(whole), 23)]
    for damaged in cut:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"02\.changes\.npz is damaged or cut short"):
            apply_changes(follower, tmp_path)
        assert steps_in(follower) == [0]
    refused = 0
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :])
        try:
            apply_changes(follower, tmp_path)
        except ValueError as error:
            assert "02.changes.npz is damaged" in str(error)
            assert steps_in(follower) == [0]
            refused += 1
        else:  # such as a member's date
            assert (
                follower.weights[0].numpy().sum(1).tolist() == ([4] * 2 + [0] * 18) * 2 + [0] * 10
            )
            follower = built()
    assert refused > len(whole) / 6


def test_a_gap_stops_at_the_file_before_until_it_is_filled_or_a_full_file_comes(tmp_path):
    log, paths = logged(tmp_path, 4)
    kept, patient, other = paths[2].read_bytes(), built(), built()
    paths[2].unlink()
    for follower in (patient, other):
        with pytest.raises(ValueError, match=r"03\.changes\.npz is missing"):
            apply_changes(follower, tmp_path)
        assert steps_in(follower) == [0, 1]
    paths[2].write_bytes(kept)
    assert apply_changes(patient, tmp_path) == 2
    paths[2].write_bytes(b"damaged")
    log.save(full=True)
    assert apply_changes(other, tmp_path) == 1
    assert steps_in(patient) == steps_in(other) == [0, 1, 2, 3]


def test_a_log_without_a_full_file_or_a_folder_is_refused(tmp_path):
    logged(tmp_path)[1][0].unlink()
    with pytest.raises(ValueError, match="has no full file to start from"):
        apply_changes(built(), tmp_path)
    with pytest.raises(FileNotFoundError, match="absent cannot be listed"):
        apply_changes(built(), tmp_path / "absent")


@pytest.mark.parametrize("full", [False, True])
def test_a_file_of_another_log_is_refused(full, tmp_path):
    logged(tmp_path / "ours", 2)
    stray = shutil.copy(logged(tmp_path / "theirs", 2)[0].save(full), tmp_path / "ours")
    with pytest.raises(ValueError, match=r"03\.\w+\.npz belongs to another log"):
        apply_changes(follower := built(), tmp_path / "ours")
    assert steps_in(follower) == ([] if full else [0, 1])
    os.remove(stray)
    apply_changes(follower, tmp_path / "ours")
    logged(tmp_path / "new", 1)
    for other in ("theirs", "new"):
        with pytest.raises(ValueError, match="belongs to another log"):
            apply_changes(follower, tmp_path / other)
    assert steps_in(follower) == [0, 1]


def test_a_file_of_another_writer_of_the_same_log_is_refused(tmp_path):
    ours, _ = logged(tmp_path / "ours", 1)
    shutil.copytree(tmp_path / "ours", tmp_path / "copy")
    ours.save()
    shutil.copy(logged(tmp_path / "copy", 2)[1][1], tmp_path / "ours")
    with pytest.raises(ValueError, match=r"03\.changes\.npz comes from another writer"):
        apply_changes(built(), tmp_path / "ours")
    with pytest.raises(ValueError, match="Another ChangeLog has written"):
        ours.save()
    ours.close()
    assert ours.save().endswith("04.full.npz")


def test_a_renamed_file_and_a_later_format_are_refused(tmp_path):
    _, paths = logged(tmp_path)
    paths[2].replace(paths[1])
    with pytest.raises(ValueError, match=r"was written as 0+3\.changes\.npz"):
        apply_changes(built(), tmp_path)
    with zipfile.ZipFile(paths[1], "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "tf_embag.changes", "version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade tf_embag"):
        apply_changes(built(), tmp_path)


def test_a_writer_whose_last_file_is_deleted_writes_a_full_one(tmp_path):
    log, paths = logged(tmp_path)
    paths[2].unlink()
    assert log.save().endswith("04.full.npz")


@pytest.mark.parametrize("room", [0, 200, 700])
def test_a_full_disk_loses_nothing_but_the_unfinished_file(room, tmp_path):
    log, paths = logged(tmp_path, 1)
    add_one(log.model, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"02\.changes\.npz could not be written.*too large"):
            log.save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == paths
    add_one(log.model, 2)
    assert log.save().endswith("02.changes.npz")
    apply_changes(follower := built(), tmp_path)
    assert steps_in(follower) == [0, 1, 2]


WRITER = """
import itertools, sys, numpy as np, tf_embag
layer = tf_embag.layers.EmbeddingBag(100_000, 4)
layer.build()
log = tf_embag.ChangeLog(layer, sys.argv[1])
for number in itertools.count(1):
    layer.set_tables({layer.name: np.full((100_000, 4), number, "f4")})
    log.save()
"""


@pytest.mark.slow
def test_a_writer_that_is_stopped_or_killed_at_any_point_leaves_whole_files(tmp_path):
    follower, applied, stopped_in_a_file = built(100_000), 0, 0
    random = np.random.default_rng(0)
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) as writer:
        try:
            while not list(tmp_path.glob("*.npz")):
                assert writer.poll() is None
                time.sleep(0.01)
            while stopped_in_a_file < 15:
                assert writer.poll() is None
                writer.send_signal(signal.SIGCONT)
                time.sleep(random.uniform(0, 0.01))
                # A stopped writer has left what a killed one would.
                writer.send_signal(signal.SIGSTOP)
                os.waitpid(writer.pid, os.WUNTRACED)
                applied += apply_changes(follower, tmp_path)
                assert (follower.weights[0].numpy() == applied).all()
                stopped_in_a_file += len(list(tmp_path.glob(".unfinished-*")))
        finally:
            writer.kill()
    ChangeLog(follower, tmp_path).save()
    assert list(tmp_path.glob(".*")) == []
    assert apply_changes(built(100_000), tmp_path) == 1
