"""The rules, as pure functions of events and time. Nothing here does I/O, reads a clock or starts a thread."""
