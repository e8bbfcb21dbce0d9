"""What can be decided before any weight is read."""
