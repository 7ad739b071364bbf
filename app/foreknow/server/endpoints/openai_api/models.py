"""`GET /v1/models`: OpenAI-compatible model listing."""

import time
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from foreknow.server.state import get_server_state

router = APIRouter()


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(default_factory=lambda: int(time.time()))
    owned_by: str = "foreknow"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


@router.get("/v1/models")
async def models(request: Request) -> ModelList:
    """List the served model. There is always exactly one."""
    return ModelList(data=[_build_model_card(request)])


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> ModelCard:
    """Return the served model. As in a chat completion, any `name` refers to it."""
    return _build_model_card(request)


def _build_model_card(request: Request) -> ModelCard:
    state = get_server_state(request)
    return ModelCard(id=state.service.model_name, created=state.start_timestamp)
