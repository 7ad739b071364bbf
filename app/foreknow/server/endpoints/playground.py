"""`GET /` and `GET /static/{name}`: the playground's static files."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

_STATIC_DIRECTORY = Path(__file__).parents[1] / "static"
# An allowlist: a request's path is never joined to a file system path.
_STATIC_FILES = {path.name: path for path in _STATIC_DIRECTORY.iterdir()}
# Answers and passages are untrusted. If one were ever parsed as HTML, this policy stops it loading or running anything.
_CONTENT_SECURITY_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"

router = APIRouter(include_in_schema=False)


@router.get("/static/{name}")
async def get_static_file(name: str) -> FileResponse:
    if name not in _STATIC_FILES:
        raise HTTPException(404)
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"}
    return FileResponse(_STATIC_FILES[name], headers=headers)


@router.get("/")
async def get_playground_page() -> FileResponse:
    return await get_static_file("index.html")
