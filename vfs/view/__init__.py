"""The clean tree: names, attributes, versions and opening. It needs no FUSE."""
