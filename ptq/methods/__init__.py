"""Tensors in, codes and scales out. Nothing here knows of models or files."""
