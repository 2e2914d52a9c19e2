"""How the bytes of a served shard are made from its source, with any stand-ins."""
