"""A run as anyone but its owner sees it, and acts on it."""
