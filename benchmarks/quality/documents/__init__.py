"""Chat over real documentation sets: the quality of the answers, and the overhead for unrelated requests."""
