"""The executor of the ops that take `Bags`, for the CUDA kernels.

SavedModels of earlier releases hold these ops for a CPU too, and take their gradient from here.
"""

from tf_embag.backends.cuda import gradients  # noqa: F401
