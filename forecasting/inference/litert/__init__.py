"""Inference on a CPU with LiteRT. Only `converter`, in a child process, imports TensorFlow."""
