"""glibc's settings are the whole process's, so each case runs in a process of its own."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import tf_embag.training.memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# The module is loaded by its path, which spares importing TensorFlow.
STEPS = """
import ctypes, json, resource, runpy, sys

def faults_in_steps():
    counts = []
    for _ in range(5):
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        temporaries = [bytearray(b"x") * (8 << 20) for _ in range(16)]
        del temporaries
    return counts[-1] - counts[-2]

def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20

module = runpy.run_path(sys.argv[1])
kept_between_steps = module["kept_between_steps"]
seen = {"faults before": faults_in_steps(), "before": megabytes()}
with kept_between_steps():
    with kept_between_steps():  # as validation is, within training
        ctypes.CDLL(None).mallopt(-3, 128 << 10)  # as TensorFlow's generator_dataset_op.cc does
    module["renew"]()
    seen |= {"faults": faults_in_steps(), "during": megabytes()}
print(json.dumps(seen | {"after": megabytes()}))
"""


def observed(**settings):
    command = [sys.executable, "-c", STEPS, Path(tf_embag.training.memory.__file__)]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    return json.loads(subprocess.check_output(command, env=environment | settings))


def test_a_steps_memory_is_kept_for_the_next_and_returned_at_the_end():
    seen = observed()
    assert seen["faults"] < seen["faults before"] / 10
    assert seen["during"] > seen["before"] + 100 and seen["after"] < seen["before"] + 10


@pytest.mark.parametrize(
    "settings",
    [{"MALLOC_TRIM_THRESHOLD_": "4096"}, {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=4096"}],
    ids=["variable", "tunable"],
)
def test_the_users_own_settings_are_left_alone(settings):
    seen = observed(**settings)
    assert seen["during"] < seen["before"] + 10
