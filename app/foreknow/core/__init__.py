"""Plain types shared by all layers, and the backend interface. Imports no torch."""
