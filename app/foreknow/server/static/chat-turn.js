// One turn of the chat: the user's message, and the state and elements of its streamed reply.

import { createElement, updateChildren } from "./dom.js";
import { createFeedbackElements } from "./feedback.js";
import { ACTIONS, LOADING_MESSAGE, REASON_MESSAGES, ROUTE_LABELS, TRUNCATION_NOTE, formatThreshold } from "./format.js";
import { createReplyNodes } from "./reply-text.js";
import { createSourceFigure } from "./sources.js";

const formatClaimCount = (count) => `${count} ${count === 1 ? "claim" : "claims"}`;

/** Describe the outcome of the claim check, from the `foreknow` field of the last chunk. */
function formatClaimSummary({ action, claims, withheld_claim_count: withheldCount, claim_threshold: threshold }) {
  if (!claims && !withheldCount) return action === "abstained" ? "" : "No claim check ran on this reply.";
  if (!claims?.length && !withheldCount) return action === "abstained" ? "" : "No claims were found.";
  const unsureCount = claims?.filter(({ score }) => score < threshold).length;
  const counts = [
    `${formatClaimCount(claims?.length ?? 0)} shown${unsureCount ? ` (${unsureCount} below the threshold)` : ""}`,
    `${withheldCount} withheld`,
  ];
  return `${counts.join(", ")}. Claim threshold: ${formatThreshold(threshold ?? null)}.`;
}

/** Return the sentences that explain why the model's own answer was not used. */
function formatRouteNotes({ action, reason, attempts }) {
  if (action === "answered") return [];
  const failedAttempts = attempts.filter(({ cause }) => cause);
  return [REASON_MESSAGES[reason], ...failedAttempts.map(({ route, cause }) => `${ROUTE_LABELS[route]}: ${cause}`)];
}

export class ChatTurn {
  #text = "";
  #claims = [];
  #decision = null;
  #finishReason = null;
  #textElement = createElement("div", { className: "reply-text", dir: "auto" });
  #sourcesElement = createElement("div", { className: "sources" });
  #notesElement = createElement("div", { className: "reply-notes small" }, LOADING_MESSAGE);

  constructor(message) {
    this.message = message;
    this.element = createElement(
      "li",
      { ariaBusy: "true" },
      createElement("p", { className: "user-message", dir: "auto" }, message),
      this.#textElement,
      this.#sourcesElement,
      this.#notesElement,
    );
  }

  /** Return the messages that later requests repeat. A turn without a reply has none, so that the roles alternate. */
  getMessages() {
    if (!this.#text.trim()) return [];
    return [
      { role: "user", content: this.message },
      { role: "assistant", content: this.#text },
    ];
  }

  /** Return the reply and its notes as plain text, for screen readers. */
  getAnnouncement() {
    return `${this.#textElement.innerText} ${this.#notesElement.innerText}`;
  }

  addChunk({ choices: [choice], foreknow: decision, foreknow_claims: newClaims }) {
    this.#text += choice?.delta.content ?? "";
    this.#finishReason = choice?.finish_reason ?? this.#finishReason;
    this.#decision = decision ?? this.#decision;
    this.#claims = decision?.claims ?? [...this.#claims, ...(newClaims ?? [])];
    updateChildren(this.#textElement, createReplyNodes(this.#text, this.#claims));
    if (decision) this.#renderNotes([LOADING_MESSAGE]);
  }

  markComplete() {
    const truncationNote = this.#finishReason === "length" ? TRUNCATION_NOTE : "";
    this.#finishReply([formatClaimSummary(this.#decision), truncationNote]);
    this.element.append(...createFeedbackElements(this.#decision));
  }

  markStopped() {
    this.#finishReply([this.#formatInterruption("Stopped.")]);
  }

  markFailed(errorMessage) {
    this.#finishReply([this.#formatInterruption("Failed.")]);
    this.element.append(createElement("p", { className: "notice error", role: "alert" }, errorMessage));
  }

  #formatInterruption(cause) {
    return `${cause} ${this.#text.trim() ? "The reply is incomplete." : "Later requests omit this message."}`;
  }

  #finishReply(notes) {
    this.element.ariaBusy = null;
    const sources = this.#decision?.sources ?? [];
    this.#sourcesElement.replaceChildren(...sources.map((source) => createSourceFigure(source, this.#text)));
    this.#renderNotes(notes);
  }

  /** Show the action, once it is known, and `notes`. Empty notes are omitted. */
  #renderNotes(notes) {
    const action = this.#decision?.action;
    const badges = action ? [createElement("strong", { className: `action ${action}` }, ACTIONS[action].label)] : [];
    const texts = [...(action ? formatRouteNotes(this.#decision) : []), ...notes].filter(Boolean);
    this.#notesElement.replaceChildren(...badges, ...texts.map((text) => createElement("span", {}, text)));
  }
}
