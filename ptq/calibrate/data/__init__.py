"""From a dataset to tokens: location.py finds it, reading.py streams its records, and tokens.py encodes them."""
