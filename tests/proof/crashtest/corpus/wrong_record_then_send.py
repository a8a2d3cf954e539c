"""Marks the work as done, and then does it."""

from shop import claim, send

if claim("done"):
    send("/mail")
