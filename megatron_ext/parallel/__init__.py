"""How the ranks share the work: their groups, their collectives, and where each weight lies."""
