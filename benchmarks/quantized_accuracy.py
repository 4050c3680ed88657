"""Trains the text classifier example, and scores it with float32, int8 and int4 tables."""

import argparse
import pathlib
import runpy
import tempfile

import keras
import numpy as np
import tensorflow as tf

import tf_embag

EXAMPLE = pathlib.Path(__file__).parents[1] / "examples" / "text_classifier.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", metavar="TRAIN.csv")
    parser.add_argument("test", metavar="TEST.csv")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    example = runpy.run_path(str(EXAMPLE))
    keras.utils.set_random_seed(args.seed)

    texts, labels = example["read"](args.train)
    test_texts, test_labels = example["read"](args.test)
    classes, targets = np.unique(labels, return_inverse=True)
    trained = example["train"](texts, targets)

    print("| Table | Table, MB | Export, MB | Accuracy, % | Answers that differ from float32's |")
    print("|---|---|---|---|---|")
    answers = {}
    for mode in ("float32", "int8", "int4"):
        model = keras.models.clone_model(trained)
        model.set_weights(trained.get_weights())
        (bag,) = (one for one in model.layers if isinstance(one, tf_embag.layers.EmbeddingBag))
        if mode != "float32":
            bag.quantize(mode)
        with tempfile.TemporaryDirectory() as folder:
            tf_embag.export(model, folder)
            files = (path for path in pathlib.Path(folder).rglob("*") if path.is_file())
            export_bytes = sum(path.stat().st_size for path in files)
        answers[mode] = classes[np.argmax(model(tf.constant(test_texts)), 1)]
        print(
            f"| {mode} | {bag.get_tables()[bag.name].nbytes / 1e6:.1f} | {export_bytes / 1e6:.1f} "
            f"| {100 * np.mean(answers[mode] == test_labels):.2f} "
            f"| {np.sum(answers[mode] != answers['float32'])} of {len(test_texts):,} |"
        )
    print(f"\nThe table has {bag.input_dim:,} rows of width {bag.output_dim}.")


if __name__ == "__main__":
    main()
