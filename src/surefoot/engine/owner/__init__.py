"""Drives a run that this process has claimed. Start at `obtain`."""
