"""Adapters for agent frameworks and protocols. They import `surefoot`, and none of the packages under it."""
