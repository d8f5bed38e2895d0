"""Flags: their declarations, parsing and checks. Nothing here imports torch."""
