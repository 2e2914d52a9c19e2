"""Files that describe shards, and whether they are still right about the view."""
