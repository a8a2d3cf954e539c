"""Tools that test recovery claims: the crash test, the replay check, the simulator and the demo."""
