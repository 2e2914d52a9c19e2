"""The process behind a mount: its lifetime, mount point, control socket, log and metrics."""
