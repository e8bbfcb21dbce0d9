"""A model without its weights, streamed a block at a time. All use of transformers' internals is here."""
