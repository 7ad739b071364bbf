"""Request handling shared by the endpoints: authentication, admission, body parsing, cancellation and timing."""
