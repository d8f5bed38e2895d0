"""From the replay of an iteration to the cause of its loss. Nothing here imports torch."""
