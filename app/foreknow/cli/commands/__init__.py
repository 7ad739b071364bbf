"""The inference commands, one per module. Function and parameter names are the public command and option names."""
