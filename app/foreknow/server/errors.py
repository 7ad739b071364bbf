"""Converts every exception to a JSON response in OpenAI's error format."""

import math
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from foreknow.errors import ForeknowError

CLIENT_CLOSED_REQUEST = 499  # nginx's non-standard status for a client that disconnects before the response
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetail


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(ForeknowError)
    async def handle_foreknow_error(request: Request, error: ForeknowError) -> JSONResponse:
        return create_error_response(error)

    @app.exception_handler(HTTPException)
    async def handle_http_exception(request: Request, error: HTTPException) -> JSONResponse:
        code = HTTPStatus(error.status_code).name.lower()
        return _create_json_response(error.status_code, error.detail, code, headers=error.headers)

    @app.exception_handler(ClientDisconnect)
    async def handle_client_disconnect(request: Request, error: ClientDisconnect) -> JSONResponse:
        return _create_json_response(CLIENT_CLOSED_REQUEST, "The client disconnected", "client_disconnected")

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> JSONResponse:
        return _create_json_response(500, "Internal error; see the server log for the cause", ForeknowError.code)


def create_error_response(error: ForeknowError) -> JSONResponse:
    """Create the response for `error`, with the `WWW-Authenticate` or `Retry-After` header that its status needs."""
    headers = _HEADERS_BY_STATUS.get(error.status)
    if error.status == 429 and error.retry_after is not None:
        headers = {"Retry-After": str(math.ceil(error.retry_after))}
    return _create_json_response(error.status, str(error), error.code, error.param, headers)


def create_error_body(status: int, message: str, code: str, param: str | None) -> ErrorReply:
    """Create an error body whose `type` is OpenAI's category for `status`."""
    if status == 429:
        error_type = "rate_limit_error"
    elif status < 500:
        error_type = "invalid_request_error"
    else:
        error_type = "server_error"
    return ErrorReply(error=ErrorDetail(message=message, type=error_type, param=param, code=code))


def _create_json_response(
    status: int, message: str, code: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return JSONResponse(create_error_body(status, message, code, param).model_dump(), status, headers)
