"""Learning a model's structure by running its code on random weights, in place of a table of architectures."""
