"""Recording where a script is in its loops, and getting back there."""
