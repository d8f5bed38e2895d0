"""Hugging Face models, in both directions."""
