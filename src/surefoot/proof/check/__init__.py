"""`surefoot check`: a fixture of events against a store, and stored runs against today's code."""
