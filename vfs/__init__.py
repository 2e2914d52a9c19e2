"""From knowledge to bytes: the clean view of a source, and the FUSE mount that serves it."""
