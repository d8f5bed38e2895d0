"""The names in a folder of checkpoints that both a file system and an object store need."""

TRACKER = "latest_checkpointed_iteration.txt"
# The tracker's next content. It is written before a checkpoint is committed, so a crash between the two loses nothing.
NEXT_TRACKER = f".{TRACKER}.next"
