"""What a run writes. The loop fills `shards.py`'s work format, and an `Exporter` makes the result of it."""
