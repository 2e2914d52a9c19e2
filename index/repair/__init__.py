"""Putting the original bytes of a shard back, from other copies of it."""
