"""What programs, the command and the desk call: the app, its decorators, handles, the worker, states and streams."""
