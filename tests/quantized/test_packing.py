"""Packed rows have PyTorch's layout and rounding, byte for byte."""

import numpy as np
import pytest
import reference
from batches import (
    BAD_ARGUMENT,
    assert_close,
    assert_equal,
    assert_same_bits,
    bag_layer,
    random_batch,
    random_table,
)

from tf_embag.layers import EmbeddingBag
from tf_embag.quantization import pack, unpack

pytestmark = pytest.mark.parametrize("mode", ["int8", "int4"])


@pytest.fixture
def peer(mode):
    """Calls PyTorch's quantized op for this mode, on arrays."""
    torch = pytest.importorskip("torch")

    def call(name, *arrays, **options):
        op = getattr(
            torch.ops.quantized, f"embedding_bag_{'byte' if mode == 'int8' else '4bit'}_{name}"
        )
        options = {
            k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()
        }
        return op(*map(torch.tensor, arrays), **options).numpy()

    return call


def awkward_table(width):
    """Rows of many scales and offsets, constant rows, and values halfway between two codes."""
    rng = np.random.default_rng(width)
    scales, shifts = 10.0 ** rng.integers(-9, 4, (300, 1)), rng.choice([0, 0, 1, -30], (300, 1))
    table = rng.normal(size=(300, width)) * scales + shifts
    table[:3] = [[0], [0.1], [-7]]
    table[3:5] = np.arange(width) % 15 + 0.5
    table[3:5, :2] = [[0, 15], [0, 255]]
    return table.astype(np.float32)


@pytest.mark.parametrize("width", [2, 6, 16, 34, 128, 600])
def test_packing_gives_pytorchs_bytes(peer, mode, width):
    table = awkward_table(width)
    layer = bag_layer(table)
    layer.quantize(mode)
    assert_same_bits(pack(table, mode), peer("prepack", table))
    assert_same_bits(layer.get_tables()[layer.name], peer("prepack", table))


def test_pytorchs_bytes_unpack_to_pytorchs_values(peer, mode):
    packed = peer("prepack", awkward_table(34))
    np.testing.assert_allclose(unpack(packed, mode), peer("unpack", packed), rtol=1e-6, atol=1e-3)
    assert_close(unpack(packed, mode), reference.dequantize(packed, mode, 34))


@pytest.mark.parametrize("weights", [None, "float32"])
@pytest.mark.parametrize("width", [2, 34, 128])
def test_each_looks_up_the_others_table_alike(backend, peer, mode, width, weights):
    table, batch = random_table(11, width), random_batch("offsets", weights=weights)
    layer = EmbeddingBag.from_packed(peer("prepack", table), mode, combiner="sum")
    expected = peer(
        "rowwise_offsets",
        pack(table, mode),
        batch.ids,
        batch.splits[:-1],
        per_sample_weights=batch.weights,
    )
    assert_close(layer(**batch.arguments()), expected)


@pytest.mark.parametrize("width", [1, 2, 7, 33])
def test_any_width_comes_back_within_half_a_step(mode, width):
    table = random_table(50, width)
    packed = pack(table, mode)
    assert packed.shape == (50, width + 8 if mode == "int8" else (width + 1) // 2 + 4)
    half_step = np.ptp(table, axis=1, keepdims=True) / (510 if mode == "int8" else 30)
    # int4 stores its scale and minimum in float16.
    slack = np.abs(table).max(axis=1, keepdims=True) * (1e-6 if mode == "int8" else 2e-3)
    assert np.all(np.abs(unpack(packed, mode, width) - table) <= half_step + slack)
    assert_close(unpack(packed, mode, width), reference.dequantize(packed, mode, width))


def test_constant_rows_are_exact(mode):
    table = np.float32([[0] * 3, [-2.5] * 3, [1024] * 3])
    assert_equal(unpack(pack(table, mode), mode, 3), table)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused_with_its_row(mode, bad):
    table = random_table(50, 4)
    table[37, 2] = bad
    with pytest.raises(ValueError, match="37"):
        pack(table, mode)


def test_a_row_whose_scale_would_overflow_is_refused(mode):
    with pytest.raises(ValueError, match=r"(?i)row"):
        pack(np.float32([[-3e38, 3e38] if mode == "int8" else [-7e4, 0]]), mode)


@pytest.mark.parametrize(
    ("packed", "output_dim"),
    [
        (np.zeros([3, 12], np.float32), None),
        (np.zeros([12], np.uint8), None),
        (np.zeros([3, 4], np.uint8), None),
        (np.zeros([3, 12], np.uint8), 5),
    ],
    ids=["floats", "flat", "no codes", "another width"],
)
def test_bytes_that_cannot_be_a_packed_table_are_refused(mode, packed, output_dim):
    with pytest.raises(BAD_ARGUMENT):
        unpack(packed, mode, output_dim)
    with pytest.raises(BAD_ARGUMENT):
        EmbeddingBag.from_packed(packed, mode, output_dim)


def test_every_scale_and_minimum_is_read_exactly(mode):
    patterns = np.arange(2**16).astype(np.uint32 if mode == "int8" else np.uint16)
    if mode == "int8":  # every sign and exponent, with and without low bits
        patterns = np.hstack([patterns << 16, patterns * 65537])
    floats = patterns.view(f"<f{patterns.itemsize}")
    with np.errstate(invalid="ignore"):
        expected = floats.astype(np.float32)
        expected[np.abs(expected) < np.finfo(np.float32).tiny] = 0  # TensorFlow flushes these
    for trailer in ([floats, np.zeros_like(floats)], [np.zeros_like(floats), floats]):
        packed = np.hstack([np.ones((len(floats), 1), np.uint8), np.stack(trailer, 1).view("u1")])
        np.testing.assert_array_equal(unpack(packed, mode, 1)[:, 0], expected)
