"""Gets exact bytes back from copies that may each be damaged. The mount and `repair` share it."""
