"""The routes by which a question is answered, and the router that tries them in order."""
