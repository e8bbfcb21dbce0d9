"""Everything that is decided or refused before a weight is read. Defaults adapt; requests do not."""
