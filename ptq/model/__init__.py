"""Checkpoints in and out, block streaming, and all use of transformers internals."""
