"""Drives the rules in `core` over a store."""
