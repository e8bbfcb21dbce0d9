"""A model without its weights, streamed a block at a time."""
