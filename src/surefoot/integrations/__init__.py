"""Adapters for agent frameworks and protocols, each built on the public API alone."""
