"""The reference models in examples/ learn planted patterns from a user's own files."""

import gzip
import importlib
import pathlib
import re

import numpy as np
import pytest
import tensorflow as tf

pytest.importorskip("keras_rs")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "examples")
    return importlib.import_module


def write_users(path, lists):
    lines = (" ".join([f"u{user}", *(f"i{x}" for x in own)]) for user, own in enumerate(lists))
    path.write_text("\n".join(lines))
    return str(path)


def figure(name, printed):
    return float(re.findall(rf"{name}: ([\d.]+)", printed)[-1])


def test_recall_and_ndcg_are_averaged_over_the_users_who_want_an_item(example):
    ranked, wanted = np.array([[1, 2], [3, 4], [5, 6]]), tf.ragged.constant([[2, 8, 9], [], [5]])
    second = 1 / np.log2(3)
    found = example("interactions").recall_and_ndcg(ranked, wanted)
    np.testing.assert_allclose(found, [(1 / 3 + 1) / 2, (second / (1 + second) + 1) / 2])


def test_the_best_items_leave_out_those_that_a_user_has_seen(example):
    seen = tf.ragged.constant([[3, 1], []], tf.int64)
    best = example("interactions").best_unseen(tf.ones([2, 1]), tf.range(4.0)[:, None], seen, 2)
    assert best.tolist() == [[2, 0], [3, 2]]


def test_a_file_of_users_may_be_saved_in_any_usual_way(example, tmp_path):
    read, path = example("interactions").read, tmp_path / "users.txt"
    path.write_bytes("\ufeffann\té 2\r\n\r\nbo,3\r\nann 4\r\ncy".encode())
    assert read(path) == {"ann": ["é", "2", "4"], "bo": ["3"], "cy": []}
    for content, message in [(b"ann\n", "has no items"), ("a 1".encode("utf-16"), "UTF-8")]:
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            read(path)


@pytest.mark.slow
def test_two_towers_find_the_rest_of_a_users_group(example, tmp_path, capsys):
    random = np.random.default_rng(0)
    lists = [20 * (user % 30) + random.permutation(20)[:12] for user in range(600)]
    train = write_users(tmp_path / "train.txt", [own[:9] for own in lists])
    test = write_users(tmp_path / "test.txt", [own[9:] for own in lists])
    example("two_towers").main([train, test, "--epochs", "15", "--width", "16"])
    assert figure("Recall@20", capsys.readouterr().out) > 0.9  # chance is 0.03


@pytest.mark.slow
def test_self_attention_finds_the_item_after_a_users_latest(example, tmp_path, capsys):
    lists = [(user + np.arange(3 + user % 17)) % 200 for user in range(1200)]
    arguments = ["--epochs", "8", "--width", "32", "--length", "6"]
    example("next_item").main([write_users(tmp_path / "sequences.txt", lists), *arguments])
    assert figure("NDCG@10", capsys.readouterr().out) > 0.8  # chance is 0.02


@pytest.mark.slow
@pytest.mark.native
def test_the_click_model_goes_from_a_raw_log_to_an_export_of_strings(example, tmp_path, capsys):
    model, random, lines = example("click_model"), np.random.default_rng(0), []
    for ad in random.integers(0, 20, 3000):
        counts = random.choice(["", "-1", "0", "70000"], 13)
        others = random.choice(["", "68fd1e64", "00000123"], 25)
        lines.append("\t".join([str(ad % 2), *counts, f"{ad:08x}", *others]))
    (path := tmp_path / "day_0.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    options = ["--rows", "100", "--batch-size", "64", "--export", str(tmp_path / "ranker")]
    model.main([str(path), *options])
    assert figure("test AUC", capsys.readouterr().out) > 0.99
    request = {name: tf.zeros(2) for name in model.COUNTS}
    request |= {name: tf.constant(["", "unseen"]) for name in model.CATEGORIES}
    request["C1"] = tf.constant(["0000000a", "0000000b"])
    server = tf.saved_model.load(tmp_path / "ranker")
    even, odd = server.signatures["serving_default"](**request)["p"].numpy()[:, 0]
    assert even < 0.5 < odd
