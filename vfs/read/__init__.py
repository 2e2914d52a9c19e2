"""The path of a healthy read: its plan, the segment cache, inflating and gzip wrapping."""
