"""Load tests of the HTTP server: overload, fairness and injected faults."""
