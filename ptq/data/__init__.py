"""From a dataset to tokens.

dataset.py finds it, reading.py streams its rows, records.py finds the text or chat in each, and drawing.py makes
sequences of those.
"""
