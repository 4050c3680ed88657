"""Calls the kernels through cc/cuda/tests/c_api.cu, which has the same structs. No TensorFlow."""

import ctypes
import math
import weakref
from ctypes import POINTER, byref, c_double, c_int64, c_void_p

import numpy as np

# In the order of the C++ enums, and with each rule's number of slots.
STORAGES = ("float32", "float64", "float16", "bfloat16", "int8", "int4")
COMBINERS = ("sum", "mean", "sqrtn", "max")
RULES = {
    **{"sgd": 0, "momentum": 1, "nesterov": 1, "adagrad": 1},
    **{"rowwise_adagrad": 1, "adam": 2, "amsgrad": 3, "ftrl": 2},
}


class KernelError(Exception):
    pass


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class TableFields(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "rows width storage combiner padding skip scale slot_width round_sums"),
        *_fields(c_double, "max_norm norm_type"),
        ("data", c_void_p),
        ("slots", c_void_p * 3),
    )


class FeatureFields(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "table count wide bags"),
        *_fields(c_void_p, "ids splits weights values divisors winners upstream"),
    )


class BatchFields(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "table_count feature_count"),
        ("tables", POINTER(TableFields)),
        ("features", POINTER(FeatureFields)),
    )


class TorchBuffer:
    """An array's copy in a PyTorch tensor."""

    def __init__(self, array, device):
        import torch

        self.tensor = torch.tensor(array, device=device)
        self.address = self.tensor.data_ptr()

    def numpy(self):
        return self.tensor.cpu().numpy().copy()


class GuardedBuffer:
    """An array's copy in the emulation's memory, which faults just past its end."""

    def __init__(self, array, library):
        memory = c_void_p()
        library.cudaMallocAsync(byref(memory), ctypes.c_size_t(array.nbytes), None)
        weakref.finalize(self, library.cudaFreeAsync, memory, None)
        self.address, self.like = memory.value, array
        ctypes.memmove(memory, array.tobytes(), array.nbytes)

    def numpy(self):
        data = ctypes.string_at(self.address, self.like.nbytes)
        return np.frombuffer(data, self.like.dtype).reshape(self.like.shape)


class Kernels:
    """A built library. Its arrays are tensors on `torch_device`, or else in guarded memory."""

    def __init__(self, path, torch_device=None):
        self.library, self.torch_device = ctypes.CDLL(str(path)), torch_device
        bandwidth = c_double()
        self.call("start", byref(bandwidth))
        self.bandwidth = bandwidth.value

    def put(self, array):
        if self.torch_device:
            return TorchBuffer(array, self.torch_device)
        return GuardedBuffer(array, self.library)

    def call(self, name, *arguments):
        function = getattr(self.library, f"embag_{name}")
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise KernelError(error.decode())


def encode(values, storage):
    """Floats as a table stores them; bfloat16, which NumPy lacks, as int16 bits."""
    if storage != "bfloat16":
        return values.astype(storage)
    return (values.astype(np.float32).view(np.int32) >> 16).astype(np.int16)


def decode(stored, storage):
    if storage != "bfloat16":
        return stored.astype(np.float64)
    return (stored.astype(np.int32) << 16).view(np.float32).astype(np.float64)


class Table:
    """`stored` is encoded or packed. A `shifted` table starts one value past an aligned address."""

    def __init__(
        self, kernels, stored, storage="float32", *, width=None, shifted=False, skip=False,
        combiner="sum", padding_idx=-1, max_norm=math.inf, norm_type=2.0, scale_grad_by_freq=False,
    ):  # fmt: skip
        self.kernels, self.storage, self.shifted, self.shape = (
            kernels,
            storage,
            shifted,
            stored.shape,
        )
        self.width, self.combiner = width or stored.shape[1], combiner
        self.data = kernels.put(np.pad(stored.ravel(), 1) if shifted else stored)
        self.fields = TableFields(
            len(stored), self.width, STORAGES.index(storage), COMBINERS.index(combiner),
            padding_idx, skip, scale_grad_by_freq, self.width, True, max_norm, norm_type,
            self.data.address + shifted * stored.itemsize,
        )  # fmt: skip

    def add_slots(self, rule, first_value):
        """Gives the rule its state: a first slot full of `first_value`, and the rest of 0."""
        if rule == "rowwise_adagrad":
            self.fields.slot_width = 1
        shape = (self.shape[0], self.fields.slot_width)
        values = (first_value, 0, 0)[: RULES[rule]]
        self.slots = [self.kernels.put(np.full(shape, value, np.float32)) for value in values]
        self.fields.slots = tuple(slot.address for slot in self.slots)

    def values(self):
        stored = self.data.numpy()
        return decode(stored[1:-1] if self.shifted else stored, self.storage).reshape(self.shape)


class Feature:
    """Its outputs, `values`, `divisors` and `winners`, start as values that no kernel gives."""

    def __init__(self, table, ids, splits, weights=None, upstream=None):
        self.table, put = table, table.kernels.put
        shape = (len(splits) - 1, table.width)
        self.ids, self.splits = put(ids), put(np.asarray(splits, np.int64))
        self.weights = None if weights is None else put(weights.astype(np.float32))
        self.upstream = None if upstream is None else put(upstream.astype(np.float32))
        self.values = put(np.full(shape, -1e30, np.float32))
        self.divisors = put(np.full(shape[0], -1e30, np.float32))
        self.winners = put(np.full(shape if table.combiner == "max" else 0, -2, np.int32))
        buffers = (self.ids, self.splits, self.weights, self.values, self.divisors, self.winners)
        addresses = [buffer and buffer.address for buffer in (*buffers, self.upstream)]
        self.fields = FeatureFields(0, len(ids), ids.dtype == np.int64, shape[0], *addresses)


class Batch:
    """One call's features. The backward calls use the divisors and winners that `pool` left."""

    def __init__(self, features):
        self.features = features
        self.tables = list(dict.fromkeys(feature.table for feature in features))
        self.kernels = self.tables[0].kernels
        tables = (TableFields * len(self.tables))(*(table.fields for table in self.tables))
        fields = (FeatureFields * len(features))(*(feature.fields for feature in features))
        for one, feature in zip(fields, features, strict=True):
            one.table = self.tables.index(feature.table)
        self.fields = byref(BatchFields(len(tables), len(fields), tables, fields))

    def pool(self, strict_divisors=False, zeros=False):
        self.kernels.call("pool", self.fields, strict_divisors, zeros)

    def table_gradient(self):
        """The one table's touched rows, and their sums."""
        table, outputs = self.tables[0], []

        @ctypes.CFUNCTYPE(None, c_int64, POINTER(c_void_p))
        def allocate(count, slices):
            sums = encode(np.full((count, table.width), np.nan), table.storage)
            outputs.extend(map(self.kernels.put, (np.full(count, -1), sums)))
            slices[0], slices[1] = (output.address for output in outputs)

        self.kernels.call("table_gradient", self.fields, allocate)
        return outputs[0].numpy(), decode(outputs[1].numpy(), table.storage)

    def weight_gradients(self):
        gradients = self.kernels.put(np.full(self.features[0].fields.count, np.nan, np.float32))
        self.kernels.call("weight_gradients", self.fields, c_void_p(gradients.address))
        return gradients.numpy()

    def update(self, rule, settings, step=1):
        """`settings` are the weight decay, the rate, the rule's own, and the penalty if any."""
        values = (ctypes.c_float * 7)(*settings)
        self.kernels.call("update", self.fields, list(RULES).index(rule), values, step)
