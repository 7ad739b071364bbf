"""`POST /score` and `POST /verify`: probe scores without generation."""

from fastapi import APIRouter, Request

from foreknow.protocol.schemas import (
    ScoreRequest,
    ScoreResult,
    ScoreResults,
    VerifyRequest,
    VerifyResult,
    VerifyResults,
)
from foreknow.server.openapi import build_openapi_options
from foreknow.server.state import get_server_state

router = APIRouter()


@router.post("/score", **build_openapi_options(ScoreRequest))
async def score(request: Request) -> ScoreResult | ScoreResults:
    """Estimate the probability that the model answers a question correctly, for one or a batch. Generates no tokens."""
    inference = get_server_state(request).inference
    body = await inference.parse_body(request, ScoreRequest)
    results = await inference.score_questions(request, body)
    return results[0] if body.questions is None else ScoreResults(results=results)


@router.post("/verify", **build_openapi_options(VerifyRequest))
async def verify(request: Request) -> VerifyResult | VerifyResults:
    """Estimate from the model's hidden states whether a statement is true, for one or a batch. Generates no tokens."""
    inference = get_server_state(request).inference
    body = await inference.parse_body(request, VerifyRequest)
    results = await inference.verify_statements(request, body)
    return results[0] if body.statements is None else VerifyResults(results=results)
