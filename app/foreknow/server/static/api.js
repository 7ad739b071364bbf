// The client of the server's HTTP API.

/** Dispatches `info` with each body of GET /info, and `status` with the HTTP status of each response. */
export const apiEvents = new EventTarget();

let apiKey = ""; // Held in memory only, never in browser storage.

export function setApiKey(key) {
  apiKey = key;
}

/** Send a request with the API key, if any. Throws an Error with a displayable message unless the status is 2xx. */
async function fetchApi(path, options = {}) {
  const headers = { ...options.headers };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("Cannot connect to the server. Check that it is running, then retry.");
  });
  apiEvents.dispatchEvent(new CustomEvent("status", { detail: response.status }));
  if (response.status === 401) throw new Error(apiKey ? "The API key is invalid." : "This server requires an API key.");
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server responded with HTTP status ${response.status}.`);
}

/** Fetch `/info` and dispatch it. Call it before each request: a restart may have changed the configuration. */
export async function loadServerInfo(signal) {
  const response = await fetchApi("info", { signal, cache: "no-store" });
  apiEvents.dispatchEvent(new CustomEvent("info", { detail: await response.json() }));
}

function postJson(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return fetchApi(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

/** Mark the logged reply `id` as correct or incorrect. */
export async function sendFeedback(id, correct) {
  await postJson("feedback", { id, correct });
}

/** Return the value of the field `name` in one server-sent event, with multiple lines joined. */
function getEventField(eventText, name) {
  const prefix = `${name}:`;
  const fieldLines = eventText.split(/\r?\n/).filter((line) => line.startsWith(prefix));
  return fieldLines.map((line) => line.slice(prefix.length)).join("\n").trim();
}

/**
 * POST `request` to `path`, and yield [eventName, dataText] for each server-sent event. EventSource has no POST.
 *
 * Throws on an `error` event and at the end of the stream, so the caller must return at its final event.
 */
async function* streamEvents(path, request, signal) {
  const response = await postJson(path, { ...request, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the answer was complete.");
    const eventTexts = (buffer + value).split(/\r?\n\r?\n/);
    buffer = eventTexts.pop();
    for (const eventText of eventTexts) {
      signal.throwIfAborted();
      const [eventName, dataText] = ["event", "data"].map((name) => getEventField(eventText, name));
      if (eventName === "error") throw new Error(JSON.parse(dataText).error.message);
      if (dataText) yield [eventName, dataText];
    }
  }
}

/** Yield [eventName, data] from POST /generate through the `result` event. */
export async function* streamGenerateEvents(request, signal) {
  for await (const [eventName, dataText] of streamEvents("generate", request, signal)) {
    yield [eventName, JSON.parse(dataText)];
    if (eventName === "result") return;
  }
}

/** Yield each `chat.completion.chunk` from POST /v1/chat/completions. */
export async function* streamChatChunks(request, signal) {
  for await (const [, dataText] of streamEvents("v1/chat/completions", request, signal)) {
    if (dataText === "[DONE]") return;
    yield JSON.parse(dataText);
  }
}
