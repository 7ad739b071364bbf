// The chat view: keeps the conversation, and streams each reply from POST /v1/chat/completions.

import { apiEvents, loadServerInfo, streamChatChunks } from "./api.js";
import { ChatTurn } from "./chat-turn.js";
import { addTooltipListeners, createLegendItems } from "./claims.js";
import { getElement, hasTouchScreen, renderError } from "./dom.js";
import { LOADING_MESSAGE, formatThreshold } from "./format.js";

const turns = [];
let activeController = null; // The AbortController of the reply in progress.
let serverInfo = null; // The latest response of GET /info.

/** Build the request that continues `turns` with `message`. For a null option the server applies its default. */
function buildChatRequest(message) {
  const systemMessage = getElement("system-message").value;
  const thresholdInput = getElement("claim-threshold");
  return {
    messages: [
      ...(systemMessage.trim() ? [{ role: "system", content: systemMessage }] : []),
      ...turns.flatMap((turn) => turn.getMessages()),
      { role: "user", content: message },
    ],
    claim_threshold: thresholdInput.value && !thresholdInput.disabled ? thresholdInput.valueAsNumber : null,
    on_unsure: getElement("show-unsure").checked ? "answer" : null,
  };
}

function formatClaimHint(hasClaimProbe) {
  if (serverInfo.routes.upstream) return "An upstream server generates the replies, so their claims are not checked.";
  if (!hasClaimProbe) return "This server has no claim probe, so claims are not checked.";
  if (serverInfo.routes.shadow || getElement("show-unsure").checked) {
    return "Nothing is withheld, and the model always answers. Its claims are still scored.";
  }
  return "A sentence with a claim below the threshold is withheld. Changes apply to the next reply.";
}

function renderOptions() {
  if (!serverInfo) return;
  const { routes, probes } = serverInfo;
  const claimProbe = !routes.upstream && Object.values(probes).find(({ kind }) => kind === "claim");
  const thresholdInput = getElement("claim-threshold");
  thresholdInput.disabled = !claimProbe;
  thresholdInput.placeholder = claimProbe ? `${formatThreshold(claimProbe.threshold)} (default)` : "";
  getElement("show-unsure").disabled = routes.shadow;
  getElement("legend").hidden = !claimProbe;
  getElement("claim-hint").textContent = formatClaimHint(Boolean(claimProbe));
}

function renderButtons() {
  const focusedElement = document.activeElement;
  getElement("send").disabled = Boolean(activeController);
  getElement("stop").disabled = !activeController;
  getElement("regenerate").disabled = Boolean(activeController) || !turns.length;
  getElement("new-chat").disabled = !turns.length;
  getElement("chat-examples").hidden = turns.length > 0;
  // A disabled or hidden button loses the focus. On a touch screen, focusing the input would open the keyboard.
  if (focusedElement.matches(":disabled, [hidden] *") && !hasTouchScreen()) getElement("message").focus();
}

/** Call `updateTurn`, and keep the message form in view unless the user has scrolled away from it. */
function updateWithAutoscroll(updateTurn) {
  const form = getElement("chat-form");
  const wasInView = form.getBoundingClientRect().top < innerHeight;
  updateTurn();
  if (wasInView) form.scrollIntoView({ block: "nearest" });
}

/** Append a turn for `message`, and stream its reply. */
async function sendMessage(message) {
  const request = buildChatRequest(message);
  const turn = new ChatTurn(message);
  activeController = new AbortController();
  const { signal } = activeController;
  turns.push(turn);
  getElement("turns").append(turn.element);
  getElement("status").textContent = LOADING_MESSAGE;
  renderError("");
  renderButtons();
  getElement("chat-form").scrollIntoView({ block: "nearest" });
  try {
    await loadServerInfo(signal);
    for await (const chunk of streamChatChunks(request, signal)) updateWithAutoscroll(() => turn.addChunk(chunk));
    updateWithAutoscroll(() => turn.markComplete());
  } catch (error) {
    updateWithAutoscroll(() => (signal.aborted ? turn.markStopped() : turn.markFailed(error.message)));
  }
  getElement("status").textContent = turns.includes(turn) ? turn.getAnnouncement() : "";
  activeController = null;
  renderButtons();
}

getElement("chat-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const input = getElement("message");
  const message = input.value;
  if (activeController || !message.trim()) return;
  input.value = "";
  if (hasTouchScreen()) input.blur(); // Dismiss the on-screen keyboard, which would cover the reply.
  sendMessage(message);
});
getElement("message").addEventListener("keydown", (event) => {
  // During composition, Enter confirms the input method's candidate.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  getElement("chat-form").requestSubmit();
});
for (const exampleButton of getElement("chat-examples").children) {
  exampleButton.addEventListener("click", () => {
    if (getElement("claim-threshold").reportValidity()) sendMessage(exampleButton.textContent);
  });
}
getElement("stop").addEventListener("click", () => activeController.abort());
getElement("regenerate").addEventListener("click", () => {
  if (!getElement("claim-threshold").reportValidity()) return;
  const lastTurn = turns.pop();
  lastTurn.element.remove();
  sendMessage(lastTurn.message);
});
getElement("new-chat").addEventListener("click", () => {
  activeController?.abort();
  turns.length = 0;
  getElement("turns").replaceChildren();
  renderButtons();
});
getElement("show-unsure").addEventListener("change", renderOptions);
apiEvents.addEventListener("info", ({ detail }) => {
  serverInfo = detail;
  renderOptions();
});

getElement("legend").replaceChildren(...createLegendItems());
addTooltipListeners(getElement("turns"));
