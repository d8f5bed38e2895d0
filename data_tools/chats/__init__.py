"""From a list of turns to tokens, and to the mask that says which of them are learned."""
