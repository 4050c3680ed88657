"""The kinds of file that were new in releases 0.2.0 and 0.3.0 still open. See make_stored.py."""

import pickle
import shutil

import keras
import pytest
import tensorflow as tf
from make_stored import (
    STORED,
    assert_scores,
    build_keyed_model,
    keyed_batch,
    keyed_features,
    load_saved_model,
    sequence_batch,
    train_step,
)

import tf_embag
from tf_embag.layers import EmbeddingBagCollection, Tokenizer

BATCH = keyed_batch(3)


@pytest.fixture(
    scope="module", params=sorted(STORED.glob("*/keyed.tar.xz")), ids=lambda path: path.parent.name
)
def archive(request):
    return request.param


@pytest.fixture(scope="module")
def folder(archive, tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("keyed")
    shutil.unpack_archive(archive, unpacked)
    return unpacked


def from_weights(model, folder):
    model.optimizer.build(model.trainable_variables)
    model.load_weights(folder / "model.weights.h5")


def from_checkpoint(model, folder):
    tf_embag.checkpoint(model).read(str(folder / "checkpoint" / "step")).assert_consumed()


def from_change_log(model, folder):
    assert tf_embag.apply_changes(model, folder / "changes") == 3


def from_warm_start(model, folder):
    assert not tf_embag.warm_start(model, folder / "model.keras").fresh


@pytest.mark.native
@pytest.mark.parametrize("fill", [from_weights, from_checkpoint, from_change_log, from_warm_start])
def test_keyed_tables_resume_training(folder, fill):
    model = build_keyed_model()
    fill(model, folder)
    assert_scores(model(BATCH), folder)
    train_step(model, BATCH)
    assert_scores(model(BATCH), folder, "scores_after_a_step")


def test_a_keras_file_keeps_its_keys(folder, backend):
    model = keras.saving.load_model(folder / "model.keras")
    assert_scores(model(BATCH), folder)
    assert all(keys.stats()["evicted"] for keys in model.get_layer("bags").key_map.values())


@pytest.mark.parametrize("kind", [pytest.param("native", marks=pytest.mark.native), "portable"])
def test_a_saved_model_takes_raw_keys(archive, folder, kind):
    loaded, seen = load_saved_model(folder / kind, archive.parent.name), BATCH["seen"]
    answer = loaded.signatures["serving_default"](
        user=BATCH["user"],
        page=BATCH["page"],
        seen_values=seen.values,
        seen_row_splits=seen.row_splits,
    )
    assert_scores(answer["score"], folder)


@pytest.mark.native
@pytest.mark.parametrize("archive", sorted(STORED.glob("*/keyed.tar.xz"))[1:], indirect=True)
def test_a_tf_embag_model_serves_and_resumes_training(folder):
    folder, batch = folder / "sequence", sequence_batch(3)
    for kind in ("native", "portable"):
        loaded, seen = tf.saved_model.load(str(folder / kind)), batch["seen"]
        serve = loaded.signatures["serving_default"]
        assert_scores(
            serve(seen_values=seen.values, seen_row_splits=seen.row_splits)["score"], folder
        )
    model = keras.saving.load_model(folder / "model.keras")
    assert isinstance(model, tf_embag.Model)
    train_step(model, batch)
    assert_scores(model(batch), folder, "scores_after_a_step")


def test_pickled_features_open(folder):
    old, new = pickle.loads((folder / "features.pickle").read_bytes()), keyed_features()
    configs = [EmbeddingBagCollection(one, name="bags").get_config() for one in (old, new)]
    assert configs[0] == configs[1]


def stored_tokenizer(archive, name):
    return Tokenizer.from_json((archive.parent / f"{name}.json").read_text(encoding="utf-8"))


def test_a_normalizing_tokenizer_keeps_its_ids(archive):
    text = "Straße \N{FULLWIDTH DIGIT ONE}23\N{THUMBS UP SIGN}"
    assert stored_tokenizer(archive, "normalized")(tf.constant([text])).to_list() == [[0, 1, 2]]


def test_a_wordpiece_tokenizer_keeps_its_ids(archive):
    pytest.importorskip("tensorflow_text")
    ids = stored_tokenizer(archive, "wordpiece")(tf.constant(["Cafés! tea"]))
    assert ids.to_list() == [[1, 2, 3, 0]]
