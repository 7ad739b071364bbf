"""HTTP endpoints, one `APIRouter` per module.

A route function's name is part of its OpenAPI operation ID, so renaming one changes the public API. Its docstring is
the operation's description.
"""
