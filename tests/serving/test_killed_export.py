"""What a killed export leaves behind is cleared by the next one, and nothing else is."""

import multiprocessing
import os
import pathlib
import signal

import keras
import pytest

import tf_embag
from tf_embag.exporting import staging

# Forked children only move files, so TensorFlow's threads do not matter to them.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def saver(text):
    def save(path):
        for entry in ("variables", "assets"):
            (pathlib.Path(path) / entry).mkdir(parents=True)
        for file in ("variables/data", "saved_model.pb", "fingerprint.pb"):
            (pathlib.Path(path) / file).write_text(text)

    return save


def kill_export(folder, after_renames):
    """Runs a save in a process that gets SIGKILL just before a rename."""

    def run():
        rename, left = pathlib.Path.rename, iter(range(after_renames, -1, -1))

        def rename_or_die(source, target):
            if not next(left):
                os.kill(os.getpid(), signal.SIGKILL)
            return rename(source, target)

        pathlib.Path.rename = rename_or_die
        staging.write_saved_model(folder, saver("new"))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def hidden(folder):
    return list(folder.rglob(".export-*"))


def model():
    ids = keras.Input((), dtype="int64", name="ids")
    return keras.Model(ids, tf_embag.layers.EmbeddingBag(4, 2, name="pooled")(ids))


@pytest.mark.parametrize(("killed", "renames"), [("1", 0), ("2", 0), ("2", 5)])
def test_the_next_export_clears_what_a_killed_one_left(tmp_path, killed, renames):
    if killed == "2":
        staging.write_saved_model(tmp_path / "2", saver("old"))
    kill_export(tmp_path / killed, renames)
    assert hidden(tmp_path)
    tf_embag.export(model(), tmp_path / "2")
    assert not hidden(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["2"]


@pytest.mark.parametrize("renames", range(8))
def test_one_whole_export_survives_a_kill_at_any_rename(tmp_path, renames):
    staging.write_saved_model(tmp_path / "1", saver("old"))
    kill_export(tmp_path / "1", renames)
    staging.clear_leftovers(tmp_path / "1")
    texts = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert texts == ["new" if renames else "old"] * 3
    assert not hidden(tmp_path)


def test_a_running_export_and_the_users_folders_are_left_alone(tmp_path):
    (tmp_path / ".export-notes").mkdir()
    (tmp_path / ".export-notes" / "mine.txt").write_text("mine")

    def save_while_another_exports(path):
        saver("slow")(path)
        tf_embag.export(model(), tmp_path / "2")

    staging.write_saved_model(tmp_path / "1", save_while_another_exports)
    assert (tmp_path / "1" / "saved_model.pb").read_text() == "slow"
    assert [path.name for path in (tmp_path / ".export-notes").iterdir()] == ["mine.txt"]
