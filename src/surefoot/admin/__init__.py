"""Export, import, verify and prune."""
