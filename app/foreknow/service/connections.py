"""The external resources that `Routes` configures: the retriever, the fallback and upstream models, and the log."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from foreknow.backends.openai_upstream import NEUTRAL_SAMPLING_OPTIONS, UpstreamModel
from foreknow.config import Routes
from foreknow.errors import InvalidRequestError, RemoteError
from foreknow.protocol.schemas import OnUnsure
from foreknow.remote.chat import RemoteChatModel
from foreknow.remote.endpoint import Endpoint
from foreknow.remote.errors import RemoteStatusError, is_auth_failure
from foreknow.retrieval.base import Reranker, Retriever
from foreknow.retrieval.corpus import CorpusRetriever
from foreknow.retrieval.remote import HttpRetriever, WikipediaRetriever
from foreknow.service.decision_log.log import DecisionLog

logger = logging.getLogger(__name__)

_FALLBACK_CHECK_TIMEOUT = 5  # seconds
_RETRIEVER_NAMES = {CorpusRetriever: "corpus", WikipediaRetriever: "wikipedia", HttpRetriever: "http"}


class Connections:
    """Owns the `retriever`, `fallback`, `upstream` and `log` of a gate. Each is None unless it is configured.

    Attributes:
        reranker: Ranks the retriever's passages. It is None until `load_service` sets it.
    """

    def __init__(self, routes: Routes) -> None:
        """Create the clients without sending a request.

        A local corpus is indexed here, so that an invalid one fails before the model loads.
        """
        self.routes = routes
        self.fallback = self.upstream = None
        if routes.fallback:
            endpoint = Endpoint("fallback", routes.fallback, routes.remote_seconds)
            self.fallback = RemoteChatModel(endpoint, routes.fallback_model)
        if routes.upstream:
            endpoint = Endpoint("upstream", routes.upstream, routes.remote_seconds)
            self.upstream = UpstreamModel(endpoint, routes.upstream_model, NEUTRAL_SAMPLING_OPTIONS)
        self.log = DecisionLog(Path(routes.log).expanduser(), routes.shadow) if routes.log else None
        self.retriever = _create_retriever(routes)
        self.reranker: Reranker | None = None

    async def check_connections(self, control_tokens: Sequence[str]) -> None:
        """Contact the remote models at startup, so that an invalid API key or a missing model name fails early.

        An unreachable fallback only logs a warning, since it may recover before it is needed.

        Args:
            control_tokens: The local tokenizer's special tokens, to escape in messages to the upstream server.
        """
        if self.upstream:
            self.upstream.register_control_tokens(control_tokens)
            await self.upstream.resolve_model_field()
        if not self.fallback:
            return
        try:
            await asyncio.wait_for(self.fallback.send_test_request(), _FALLBACK_CHECK_TIMEOUT)
        except (RemoteError, TimeoutError) as error:
            if isinstance(error, RemoteStatusError) and is_auth_failure(error.remote_status, error.body):
                raise
            cause = str(error) or f"The fallback server did not respond within {_FALLBACK_CHECK_TIMEOUT} s"
            logger.warning("%s. There is no escalation until it recovers", cause)

    def resolve_route(self, requested_route: OnUnsure | None) -> OnUnsure:
        """Return the route for a question below the threshold: `requested_route`, or else the first available one.

        In shadow mode the route is always "answer".

        Raises:
            InvalidRequestError: `requested_route` is not configured.
        """
        available_routes: list[OnUnsure] = []
        if self.routes.lookup:
            available_routes.append("lookup")
        if self.fallback:
            available_routes.append("escalate")
        available_routes += ["abstain", "answer"]
        if requested_route and requested_route not in available_routes:
            option = "--lookup" if requested_route == "lookup" else "--fallback"
            raise InvalidRequestError(
                f"on_unsure: `{requested_route}` requires {option}; use one of {', '.join(available_routes)}",
                "on_unsure",
            )
        if self.routes.shadow:
            return "answer"
        return requested_route or available_routes[0]

    def get_route_info(self) -> dict[str, object]:
        """Return which routes are configured. It has no URL or path, because `/info` shows it to every caller."""
        retriever_name = next((name for cls, name in _RETRIEVER_NAMES.items() if isinstance(self.retriever, cls)), None)
        return {
            "lookup": retriever_name,
            **{name: bool(getattr(self.routes, name)) for name in ("fallback", "upstream", "log", "shadow")},
        }

    async def aclose(self) -> None:
        """Close the HTTP connections that belong to the running event loop."""
        for client in (self.fallback, self.upstream, self.retriever):
            if isinstance(client, RemoteChatModel | WikipediaRetriever | HttpRetriever):
                await client.endpoint.aclose()

    def close(self) -> None:
        """Close the local corpus, if there is one."""
        if isinstance(self.retriever, CorpusRetriever):
            self.retriever.close()


def _create_retriever(routes: Routes) -> Retriever | None:
    lookup = routes.lookup
    if not lookup:
        return None
    if isinstance(lookup, str) and lookup.lower() == "wikipedia":
        return WikipediaRetriever(routes.wikipedia_url, routes.lookup_seconds, routes.contact)
    if isinstance(lookup, str) and "://" in lookup:
        return HttpRetriever(lookup, routes.lookup_seconds)
    return CorpusRetriever(Path(lookup).expanduser())
