"""Putting the original bytes of a shard back, from its index or from other copies of it."""
