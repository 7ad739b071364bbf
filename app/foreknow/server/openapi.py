"""OpenAPI metadata for the POST routes. They parse their own bodies, so FastAPI cannot infer it."""

from typing import Any

from foreknow.protocol.schemas import BaseRequest
from foreknow.server.errors import ErrorReply
from foreknow.server.middleware.disconnect import EventStreamResponse

_ERROR_STATUSES = (400, 401, 403, 408, 413, 415, 422, 429, 502, 503, 504)


def build_openapi_options(body_model: type[BaseRequest], supports_streaming: bool = False) -> dict[str, Any]:
    """Build the route decorator's keyword arguments that document the request body and the responses."""
    schema = body_model.model_json_schema()
    definitions = schema.pop("$defs", {})
    # Without an explicit example, Swagger UI fills in every field, including mutually exclusive ones.
    example = {
        name: value for name, field in body_model.model_fields.items() for value in field.examples or () if value
    }
    content = {"application/json": {"schema": _inline_references(schema, definitions), "example": example}}
    responses: dict[int, Any] = {status: {"model": ErrorReply} for status in _ERROR_STATUSES}
    if supports_streaming:
        responses[200] = {"content": {EventStreamResponse.media_type: {}}}
    return {"openapi_extra": {"requestBody": {"required": True, "content": content}}, "responses": responses}


def _inline_references(node: Any, definitions: dict[str, Any]) -> Any:
    """Replace each `$ref` with its definition: `#/$defs/...` does not resolve inside the OpenAPI document."""
    if isinstance(node, list):
        return [_inline_references(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        definition_name = node.pop("$ref").rpartition("/")[2]
        node = definitions[definition_name] | node
    return {key: _inline_references(value, definitions) for key, value in node.items()}
