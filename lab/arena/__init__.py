"""The arena: every method on real ALFWorld games, with small models. docs/arena.md has the protocol and the results."""
