"""States, streams and projections."""
