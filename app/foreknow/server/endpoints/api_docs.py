"""`GET /docs`: Swagger UI, with all of its assets served locally."""

from importlib.resources import files

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

_ASSETS_PATH = "/static/swagger"

router = APIRouter(include_in_schema=False)


def mount_swagger_assets(app: FastAPI) -> None:
    app.mount(_ASSETS_PATH, StaticFiles(directory=str(files("fastapi_swagger.resources"))))


@router.get("/docs")
async def get_docs_page(request: Request) -> Response:
    # Relative URLs also work under a reverse proxy's path prefix.
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title=request.app.title,
        swagger_js_url=f".{_ASSETS_PATH}/swagger-ui-bundle.js",
        swagger_css_url=f".{_ASSETS_PATH}/swagger-ui.css",
        swagger_favicon_url="./static/icon.svg",
    )
