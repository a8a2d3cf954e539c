"""The web inspector."""
