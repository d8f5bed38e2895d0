"""The step, the loop and evaluation."""
