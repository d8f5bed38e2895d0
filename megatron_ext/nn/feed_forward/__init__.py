"""The parts that work on each token alone: an MLP, or experts."""
