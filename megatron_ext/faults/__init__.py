"""Noticing that something is wrong, and ending or healing the run."""
