"""From a dataset to tokens.

location.py finds it, reading.py streams its rows, records.py finds the text or chat in each, and
draw.py and windows.py make sequences of those.
"""
