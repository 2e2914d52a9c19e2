"""The view as a FUSE filesystem. Only the module `libfuse` touches the library."""
