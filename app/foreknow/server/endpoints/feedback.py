"""`POST /feedback`: marks a logged reply as correct or incorrect."""

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from foreknow.protocol.feedback import FeedbackRequest, FeedbackResult
from foreknow.server.openapi import build_openapi_options
from foreknow.server.state import get_server_state

router = APIRouter()


@router.post("/feedback", **build_openapi_options(FeedbackRequest))
async def feedback(request: Request) -> FeedbackResult:
    """Store a mark on a logged reply, for `foreknow calibrate`. The server must run with `--log`."""
    state = get_server_state(request)
    body = await state.inference.parse_body(request, FeedbackRequest)
    result = await run_in_threadpool(state.service.record_feedback, body)
    state.metrics.feedback.record_mark(result)
    return result
