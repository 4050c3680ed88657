"""The executor of the C++ ops for a CPU, which read ids in the forms that users give."""

# Importing them registers the ops' gradients with TensorFlow.
from tf_embag.backends.native import gradients, transforms  # noqa: F401
