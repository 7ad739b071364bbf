"""Public datasets: their pinned files, and their conversion to question rows."""
