"""The commands. The public functions live here, and return what `--json` prints."""
