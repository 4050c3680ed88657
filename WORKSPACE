workspace(name = "tf_embag")

load("//:bazel/tensorflow.bzl", "installed_tensorflow")

installed_tensorflow(name = "tensorflow")
