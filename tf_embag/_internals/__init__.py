"""Every private name of TensorFlow and Keras that the package uses, by what it belongs to."""
