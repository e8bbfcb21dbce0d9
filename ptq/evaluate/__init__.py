"""Scoring a model against text and against its original."""
