# The op library and the core's tests, from the sources and flags that setup.py uses.

load("//:cc/flags.bzl", "COMMON_FLAGS", "CORE_FLAGS", "INSTRUCTION_SETS", "OP_FLAGS", "TEST_FLAGS")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "core_headers",
    hdrs = glob(["cc/core/*.h"]),
)

[
    cc_library(
        name = "kernels_" + name,
        srcs = ["cc/core/kernels.cc"],
        copts = COMMON_FLAGS + CORE_FLAGS + flags + ["-DEMBAG_ISA=" + name],
        linkstatic = True,
        target_compatible_with = [] if name == "baseline" else ["@platforms//cpu:x86_64"],
        deps = [":core_headers"],
    )
    for name, flags in INSTRUCTION_SETS.items()
]

cc_library(
    name = "core",
    srcs = glob(
        ["cc/core/*.cc"],
        exclude = ["cc/core/kernels.cc"],
    ),
    copts = COMMON_FLAGS + CORE_FLAGS,
    linkopts = ["-pthread"],
    linkstatic = True,
    deps = [":core_headers"] + select({
        "@platforms//cpu:x86_64": [":kernels_" + name for name in INSTRUCTION_SETS],
        "//conditions:default": [":kernels_baseline"],
    }),
)

cc_binary(
    name = "_embag_ops.so",
    srcs = glob([
        "cc/ops/*.cc",
        "cc/ops/*.h",
    ]),
    copts = COMMON_FLAGS + OP_FLAGS,
    linkshared = True,
    deps = [
        ":core",
        "@tensorflow//:framework",
    ],
)

# The package loads the library only beside this record of the TensorFlow that it was built for.
genrule(
    name = "record",
    srcs = ["@tensorflow//:record.json"],
    outs = ["_embag_ops.json"],
    cmd = "cp $< $@",
)

cc_library(
    name = "core_tests",
    testonly = True,
    srcs = glob([
        "cc/tests/*.cc",
        "cc/tests/*.h",
    ]),
    copts = TEST_FLAGS,
    linkstatic = True,
    deps = [":core"],
    alwayslink = True,
)

# A processor that lacks a set runs the best one that it has.
[
    cc_test(
        name = "core_test_" + name,
        env = {"TF_EMBAG_ISA": name},
        deps = [":core_tests"],
    )
    for name in INSTRUCTION_SETS
]
