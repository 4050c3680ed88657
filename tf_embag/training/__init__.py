"""`tf_embag.Model`: Keras's training loop, with faster steps that run under every strategy."""
