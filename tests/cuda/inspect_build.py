"""For .ci/cuda: fails unless this copy of the package was built as its argument says."""

import re
import subprocess
import sys

import cuda_builds
import pytest
from cuda_driver import KernelError, Kernels
from tensorflow.python.framework import kernels

from tf_embag.backends import library

HOST_INPUTS = {
    "EmbagLookup": [],
    "EmbagTableGrad": ["table_rows"],
    "EmbagWeightsGrad": [],
    "EmbagUpdate": ["settings", "step"],
}
HOT_KERNELS = {"PoolBags", "PoolTails", "SumHotRowTails", "StoreRowGradients", "UpdateRows"}
REPORT = re.compile(
    r"entry function '(?P<symbol>\S+)' for '(?P<architecture>\S+)'.*?"
    r"(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores.*?"
    r"Used (?P<registers>\d+) registers",
    re.DOTALL,
)


def check_registered(device, priority):
    library.ops()
    assert library.PATH.is_relative_to(cuda_builds.ROOT)
    for op, host_inputs in HOST_INPUTS.items():
        registered = kernels.get_registered_kernels_for_op(op).kernel
        (kernel,) = (k for k in registered if (k.device_type, k.priority) == (device, priority))
        assert list(kernel.host_memory_arg) == host_inputs


def check_no_spills():
    """An array in local memory is as slow as a spill, so a stack frame fails too."""
    log = "".join(path.with_suffix(".log").read_text() for path in cuda_builds.kernel_objects())
    seen = set()
    for report in REPORT.finditer(log):
        for name in (name for name in HOT_KERNELS if name in report["symbol"]):
            print(f"{name} on {report['architecture']}: {report['registers']} registers")
            assert report["stack"] == report["spills"] == "0", report[0]
            seen.add((name, report["architecture"]))
    assert seen == {(name, sm) for name in HOT_KERNELS for sm in ("sm_80", "sm_90")}


def check_runtime_is_private():
    """A CUDA symbol that the library shared could bind to TensorFlow's other version of it."""
    symbols = subprocess.check_output(["nm", "--dynamic", library.PATH], text=True)
    assert not re.findall(r" _*cuda\w+", symbols)


def check_harness_library_needs_only_a_gpu():
    path = cuda_builds.kernels_for_gpu(cuda_builds.ROOT / "build/cuda_kernels.so")
    with pytest.raises(KernelError, match="CUDA failed"):
        Kernels(path)


if __name__ == "__main__":
    if sys.argv[1] == "emulated":
        check_registered("CPU", priority=1)
    else:
        assert library.HAS_CUDA
        check_registered("GPU", priority=0)
        check_no_spills()
        check_runtime_is_private()
        check_harness_library_needs_only_a_gpu()
