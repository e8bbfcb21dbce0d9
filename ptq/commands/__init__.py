"""One file for each command. The public functions live here, and return what `--json` prints."""
