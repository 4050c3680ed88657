"""A pytest plugin that keeps the tests for the number of simulated GPUs that the process has."""

import os

import pytest

# Paths within tests/. All quick tests under them run.
PATHS = {
    1: ("gpu/test_host_tables.py", "layers/", "keys/", "optimizers/", "quantized/", "retraining/"),
    2: (
        "gpu/",
        "serving/",
        "distribute/test_mirrored.py",
        "distribute/test_keyed_replicas.py",
        "training_loop/test_replicas.py",
        "lookup/test_bad_input.py",
        "lookup/test_combiners.py",
        "lookup/test_gradients.py",
    ),
}
# Beginnings of the slow tests that run too.
SLOW = {
    1: [f"test_docs.py::test_the_code_of_a_page_runs[{x}." for x in ("README", "guide", "gpu")],
    2: [
        "gpu/",
        "distribute/test_mirrored.py::test_replicas_agree_when_rows_are_rewritten_and_rounded",
        "distribute/test_mirrored.py::test_fit_takes_ragged_ids_once_they_are_padded",
    ],
}
LEFT_OUT = (
    # These show what the native op does for a table on the CPU.
    "layers/test_graph_size.py",
    "layers/test_collection.py::test_all_features_take_one_op",
    "keys/test_keyed_lookups.py::test_one_node_maps_all_features",
    "keys/test_keyed_lookups.py::test_a_traced_call_that_only_reads_still_has_gradients",
    "optimizers/test_fusion.py",
    "optimizers/test_concatenated_gradient.py",
    "optimizers/test_row_l2.py::test_the_step_stays_fused",
    "retraining/test_change_log.py::test_a_follower_equals_the_trainer_and_resumes",
    "serving/test_export.py::test_an_earlier_native_trace_cannot_slip",
    # It needs a reader that keeps up with 150 steps.
    "keys/test_keyed_training.py::test_lookups_beside_training_see_a_keys_own_row_or_none",
    # docs/gpu.md states this limit.
    "keys/test_keyed_saving.py::test_a_file_written_beside_training_is_one_snapshot",
)


@pytest.hookimpl(trylast=True)  # after conftest.py has marked more tests as slow
def pytest_collection_modifyitems(config, items):
    gpus = int(os.environ["SIMULATED_GPUS"])
    names = {item: item.nodeid.removeprefix("tests/") for item in items}
    named = [*PATHS[gpus], *SLOW[gpus], *LEFT_OUT]
    if missing := [x for x in named if not any(name.startswith(x) for name in names.values())]:
        raise pytest.UsageError(f"{__file__} names tests that do not exist: {missing}")

    def is_kept(item):
        slow = item.get_closest_marker("slow")
        wanted = names[item].startswith(tuple(SLOW[gpus] if slow else PATHS[gpus]))
        return wanted and not names[item].startswith(LEFT_OUT)

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)
