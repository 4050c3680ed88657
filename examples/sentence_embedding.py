"""Turns a model's tokenizer.json and table of token vectors into an export that embeds strings."""

import argparse
import pathlib
import sys

import keras
import numpy as np
import safetensors

import tf_embag


def read_table(path: pathlib.Path, rows: int, name: str | None) -> np.ndarray:
    """Returns the named tensor, or else the only matrix that has a row for each token."""
    with safetensors.safe_open(path, framework="numpy") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        tables = [key for key, shape in shapes.items() if len(shape) == 2 and shape[0] >= rows]
        chosen = [key for key in tables if name in (None, key)]
        if len(chosen) != 1:
            raise ValueError(
                f"{path}: the matrices with a row for each of {rows} tokens are {tables}. There "
                "must be one, or --table must name one of them."
            )
        return file.get_tensor(chosen[0]).astype(np.float32)


def build_model(folder: pathlib.Path, table_name: str | None = None) -> keras.Model:
    """Returns a model from raw strings to the mean of their known tokens' vectors."""
    tokenizer = tf_embag.layers.Tokenizer.from_pretrained(folder)
    table = read_table(folder / "model.safetensors", tokenizer.vocabulary_size(), table_name)
    # All unknown words share one vector, which would make unrelated texts look alike.
    unknown = tokenizer.get_vocabulary_map()[tokenizer.get_tokenizer().unknown]
    bag = tf_embag.layers.EmbeddingBag.from_pretrained(
        table, combiner="mean", padding_idx=unknown, name="embedding"
    )
    return keras.Sequential([keras.Input((), dtype="string", name="text"), tokenizer, bag])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", type=pathlib.Path, help="a folder with tokenizer.json and model.safetensors"
    )
    parser.add_argument("export", type=pathlib.Path, help="the folder for the SavedModel")
    parser.add_argument("--table", metavar="NAME", help="the tensor of token vectors")
    args = parser.parse_args(argv)
    try:
        model = build_model(args.model, args.table)
        tf_embag.export(model, args.export, portable=True)
    except (ImportError, OSError, ValueError, safetensors.SafetensorError) as error:
        sys.exit(str(error))
    print(
        f"{args.export} takes `text`, and gives an `embedding` of {model.output_shape[1]} floats."
    )


if __name__ == "__main__":
    main()
