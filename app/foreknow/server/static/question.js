// The question view: sends one question to POST /generate, and shows its score, route and answer.

import { apiEvents, loadServerInfo, streamGenerateEvents } from "./api.js";
import { createElement, getElement, hasTouchScreen, renderError } from "./dom.js";
import { createFeedbackElements } from "./feedback.js";
import {
  ACTIONS,
  LOADING_MESSAGE,
  REASON_MESSAGES,
  ROUTE_LABELS,
  TRUNCATION_NOTE,
  formatProbability,
  formatThreshold,
} from "./format.js";
import { createSourceFigure } from "./sources.js";

const SIGNAL_LABELS = {
  recognition: "Recognizes the subject",
  fact: "Knows the fact, given a known subject",
  scope: "The input is a factual question",
};
const SCORE_LABELS = { correctness: "Probability of a correct answer", agreement: "Probability that samples agree" };
const RETRIEVER_LABELS = { corpus: "the corpus", wikipedia: "Wikipedia", http: "the search service" };
const ATTEMPT_OUTCOMES = {
  answered: { statusClass: "success", label: "Returned an answer" },
  no_answer: { statusClass: "warning", label: "No answer" },
  failed: { statusClass: "error", label: "Failed" },
};
const UNGATED_WARNING = "The model's output with the gate disabled. It may be incorrect.";
const MAX_SHORT_ANSWER_LENGTH = 80; // In characters. A longer answer is styled as body text.
const MIN_DRAG_DISTANCE_PX = 8; // The direction of a shorter touch movement is ambiguous.

let serverInfo = null; // The latest response of GET /info.
let thresholdOverride = null; // The slider's value, or null until the user moves it.
let touchGesture = null; // { x, y, direction, value }, during a touch that started on the slider.
let activeQuery = null; // { request, controller, decision } of the latest question.
const selectedValues = {}; // The user's selections, by the ID of the <select>.

// Request options

/** Return the options of the next request. For a null option the server applies its own default, unrounded. */
function getRequestOptions() {
  return {
    probe: selectedValues.probe ?? null,
    threshold: thresholdOverride,
    on_unsure: selectedValues["on-unsure"] ?? null,
  };
}

function hasChangedOptions() {
  return Object.entries(getRequestOptions()).some(([name, value]) => activeQuery.request[name] !== value);
}

/** Return the slider's value: the user's override, else the response's threshold, else the default in `/info`. */
function getSliderThreshold() {
  const { probe, threshold } = getRequestOptions();
  if (threshold !== null) return threshold;
  if (activeQuery?.decision && activeQuery.request.threshold === null && activeQuery.request.probe === probe) {
    return activeQuery.decision.threshold;
  }
  return serverInfo?.probes[getElement("probe").value]?.threshold ?? null;
}

// Formatting

function formatGateThreshold(threshold) {
  return formatThreshold(threshold, activeQuery?.decision?.score);
}

function formatReason(decision) {
  if (!decision.in_scope) return "The input does not appear to be a factual question, so the score is uninformative.";
  if (decision.threshold === null) return "This probe has no threshold, so no score passes the gate.";
  const threshold = formatGateThreshold(decision.threshold);
  if (decision.verdict === "knows") return `The score meets the threshold of ${threshold}, so the model may answer.`;
  return REASON_MESSAGES[decision.reason] ?? `The score is below the threshold of ${threshold}.`;
}

function formatThresholdHint(decision, threshold) {
  if (!decision || !hasChangedOptions()) return "Drag the slider: a higher threshold accepts fewer questions.";
  if (threshold === decision.threshold || getElement("probe").value !== decision.probe) {
    return "The options have changed.";
  }
  const comparison = threshold !== null && decision.score >= threshold ? "meet" : "be below";
  const usedThreshold = formatGateThreshold(decision.threshold);
  return `This result used ${usedThreshold}. Its score would ${comparison} the new threshold.`;
}

// Rendering

/**
 * Render the score, the verdict and the threshold slider.
 *
 * The verdict always comes from the response. The controls configure the next request but never send one, because the
 * server logs each request as a decision.
 */
function renderScoreCard() {
  const decision = activeQuery?.decision;
  const threshold = getSliderThreshold();
  const probe = serverInfo?.probes[getElement("probe").value];
  const thresholdText = probe ? formatGateThreshold(threshold) : "–";
  const slider = getElement("threshold");
  // The input rounds its value to its step, so the effective threshold is never read back from it.
  slider.value = threshold ?? 1;
  slider.disabled = !probe;
  slider.setAttribute("aria-valuetext", thresholdText);
  getElement("threshold-value").textContent = thresholdText;
  getElement("reset-threshold").hidden = thresholdOverride === null;
  getElement("score-label").textContent = SCORE_LABELS[(decision ?? probe)?.measures ?? "correctness"];
  getElement("score").textContent = decision ? formatProbability(decision.score, decision.threshold) : "–";
  getElement("score-fill").style.width = `${100 * (decision?.score ?? 0)}%`;
  getElement("threshold-hint").textContent = formatThresholdHint(decision, threshold);
  getElement("resubmit").hidden = !decision || !hasChangedOptions();
  const card = getElement("score-card");
  card.querySelector(".result-question").textContent = activeQuery?.request.question ?? "";
  if (decision) {
    card.dataset.verdict = decision.verdict;
    getElement("verdict").textContent = decision.verdict === "knows" ? "Knows" : "Does not know";
    getElement("reason").textContent = formatReason(decision);
  } else {
    delete card.dataset.verdict;
    getElement("verdict").textContent = activeQuery ? LOADING_MESSAGE : "No score yet";
    getElement("reason").textContent = "The probe scores the model's hidden states before any token is generated.";
  }
}

function createSignalRow(name, probability) {
  const fill = createElement("div");
  fill.style.width = `${100 * probability}%`;
  const label = createElement("dt", { textContent: SIGNAL_LABELS[name] });
  const bar = createElement("div", { className: "bar" }, fill);
  return createElement("div", {}, label, createElement("dd", {}, bar, formatProbability(probability)));
}

function renderSignals(signals) {
  const signalNames = Object.keys(SIGNAL_LABELS).filter((name) => typeof signals[name] === "number");
  getElement("signals").hidden = !signalNames.length;
  getElement("signals").replaceChildren(...signalNames.map((name) => createSignalRow(name, signals[name])));
}

/** Create one item of the route list. Falsy `details` are omitted. */
function createRouteStep(statusClass, title, ...details) {
  const lines = details.filter(Boolean).map((textContent) => createElement("p", { className: "small", textContent }));
  return createElement("li", { className: statusClass }, createElement("strong", { textContent: title }), ...lines);
}

function createAttemptStep({ route, outcome, cause, support }) {
  const { statusClass, label } = ATTEMPT_OUTCOMES[outcome];
  const supportText = typeof support === "number" ? `Passage support: ${formatProbability(support)}` : null;
  return createRouteStep(statusClass, ROUTE_LABELS[route], label, cause, supportText);
}

function isUngatedAnswer({ action, verdict }) {
  return action === "answered" && verdict !== "knows";
}

function renderRoute(decision) {
  const { verdict, action, attempts } = decision;
  const hasPassed = verdict === "knows";
  const gateStep = createRouteStep(hasPassed ? "success" : "warning", "Gate", hasPassed ? "Passed" : "Not passed");
  const isUngated = isUngatedAnswer(decision);
  const statusClass = isUngated || action === "abstained" ? "warning" : "success";
  const actionStep = createRouteStep(statusClass, ACTIONS[action].label, isUngated ? "The gate was disabled" : null);
  getElement("route").replaceChildren(gateStep, ...attempts.map(createAttemptStep), actionStep);
}

function renderSources(sources, answer = "") {
  getElement("sources").replaceChildren(...sources.map((source) => createSourceFigure(source, answer)));
}

function renderAnswer(text) {
  getElement("answer").textContent = text.trim();
  getElement("answer").classList.toggle("long", text.length > MAX_SHORT_ANSWER_LENGTH);
}

function renderDecision(decision) {
  const { action, signals, sources, model } = decision;
  getElement("model-name").textContent = model;
  getElement("answer-card").querySelector(".result-question").textContent = activeQuery.request.question;
  renderScoreCard();
  renderSignals(signals);
  renderRoute(decision);
  renderAnswer(action === "abstained" ? "I don't know." : "");
  getElement("answer").classList.toggle("abstained", action === "abstained");
  const note = isUngatedAnswer(decision) ? `Ungated answer. ${UNGATED_WARNING}` : ACTIONS[action].note;
  getElement("answer-note").textContent = note;
  renderSources(sources);
  getElement("ungated-action").hidden = action === "answered";
  getElement("ungated").hidden = true;
  getElement("result").classList.remove("loading");
  getElement("result").hidden = false;
  getElement("answer-card").scrollIntoView({ block: "nearest" });
}

/** Write the complete result to the live region, so that screen readers announce it once instead of per token. */
function announceResult(question) {
  const elementIds = ["verdict", "score", "answer", "answer-note"];
  const [verdict, score, answer, note] = elementIds.map((id) => getElement(id).textContent);
  getElement("status").textContent = `${question} ${verdict}: the score is ${score}. Answer: ${answer} (${note})`;
}

/** Fill a <select> with `options`, the server's default first. Discard a selection that is not among them. */
function renderSelect(id, options) {
  if (!options.some((option) => option.value === selectedValues[id])) delete selectedValues[id];
  getElement(id).replaceChildren(...options);
  getElement(id).value = selectedValues[id] ?? options[0]?.value;
}

function renderOnUnsureSelect({ lookup, fallback, shadow }) {
  const labels = {
    lookup: lookup && `Look up in ${RETRIEVER_LABELS[lookup]}${fallback ? ", then escalate" : ""}`,
    escalate: fallback && "Escalate to the fallback model",
    abstain: "Abstain",
    answer: "Answer anyway",
  };
  const availableValues = shadow ? ["answer"] : Object.keys(labels).filter((value) => labels[value]);
  renderSelect("on-unsure", availableValues.map((value) => new Option(labels[value], value)));
  getElement("on-unsure").disabled = shadow;
}

function renderProbeSelect(probes, defaultProbe) {
  const knowsProbeNames = Object.keys(probes).filter((name) => probes[name].kind === "knows").sort();
  const probeNames = [...new Set([defaultProbe, ...knowsProbeNames])].filter((name) => knowsProbeNames.includes(name));
  renderSelect("probe", probeNames.map((name) => new Option(name, name)));
  getElement("probe-option").hidden = probeNames.length < 2;
}

function handleServerInfo(latestInfo) {
  const previous = { model: serverInfo?.model, probe: getElement("probe").value };
  serverInfo = latestInfo;
  renderOnUnsureSelect(serverInfo.routes);
  renderProbeSelect(serverInfo.probes, serverInfo.default_probe);
  if (previous.model !== serverInfo.model || previous.probe !== getElement("probe").value) thresholdOverride = null;
  getElement("options").hidden = false;
  renderScoreCard();
}

// Requests

/** Abort the previous question, if it is still in flight, then send `question` and render its response or error. */
async function submitQuestion(question) {
  activeQuery?.controller.abort();
  const query = { request: { question }, controller: new AbortController(), decision: null };
  activeQuery = query;
  const { signal } = query.controller;
  renderError("");
  renderScoreCard();
  getElement("ungated-action").hidden = true;
  for (const id of ["answer-feedback", "ungated-feedback"]) getElement(id).replaceChildren();
  getElement("result").classList.add("loading");
  getElement("result").setAttribute("aria-busy", "true");
  getElement("status").textContent = LOADING_MESSAGE;
  try {
    await loadServerInfo(signal);
    Object.assign(query.request, getRequestOptions());
    await streamAnswer(query);
  } catch (error) {
    if (signal.aborted) return;
    renderError(error.message);
    getElement("status").textContent = "";
    if (query.decision) {
      getElement("answer-note").textContent = "Incomplete: the response stream was interrupted.";
    } else {
      activeQuery = null;
      getElement("result").hidden = true;
      renderSignals({});
      renderScoreCard();
    }
  }
  if (!signal.aborted) getElement("result").removeAttribute("aria-busy");
}

async function streamAnswer(query) {
  let text = "";
  for await (const [eventName, data] of streamGenerateEvents(query.request, query.controller.signal)) {
    if (eventName === "decision") {
      query.decision = data;
      renderDecision(data);
    } else if (eventName === "text") {
      text += data.text;
      renderAnswer(text);
    } else if (eventName === "result") {
      renderSources(data.sources, text);
      getElement("answer-feedback").replaceChildren(...createFeedbackElements(data));
      if (data.finish_reason === "length") getElement("answer-note").textContent += ` ${TRUNCATION_NOTE}`;
      announceResult(query.request.question);
    }
  }
}

/** Repeat a query with the gate disabled. Errors appear in its own panel, because the gated answer remains valid. */
async function streamUngatedAnswer({ request, controller: { signal } }) {
  const [textElement, noteElement] = [getElement("ungated-text"), getElement("ungated-note")];
  getElement("ungated-action").hidden = true;
  textElement.textContent = "…";
  noteElement.textContent = UNGATED_WARNING;
  getElement("ungated").hidden = false;
  getElement("ungated").focus(); // The focused button is now hidden.
  let text = "";
  try {
    for await (const [eventName, data] of streamGenerateEvents({ ...request, on_unsure: "answer" }, signal)) {
      if (eventName === "text") {
        text += data.text;
        textElement.textContent = text.trim();
      } else if (eventName === "result") {
        if (!text.trim()) textElement.textContent = "(empty)";
        getElement("ungated-feedback").replaceChildren(...createFeedbackElements(data));
        if (data.finish_reason === "length") noteElement.textContent += ` ${TRUNCATION_NOTE}`;
      }
    }
  } catch (error) {
    if (signal.aborted) return;
    textElement.textContent = text.trim();
    noteElement.textContent = `The request failed: ${error.message}`;
  }
}

// Event handlers

/** A range input jumps to the touch point even if the touch starts a scroll. Accept only taps and horizontal drags. */
function handleSliderInput() {
  const value = getElement("threshold").valueAsNumber;
  if (touchGesture) touchGesture.value = value;
  if (!touchGesture || touchGesture.direction === "horizontal") thresholdOverride = value;
  renderScoreCard();
}

/** Classify a touch on the slider as a tap (no direction), a horizontal drag or a vertical scroll. */
function handleSliderTouch({ type, targetTouches: [touch] }) {
  if (type === "touchstart") {
    touchGesture = { x: touch.screenX, y: touch.screenY, direction: null, value: thresholdOverride };
  } else if (touchGesture && touch) {
    const [dx, dy] = [touch.screenX - touchGesture.x, touch.screenY - touchGesture.y].map(Math.abs);
    if (Math.max(dx, dy) >= MIN_DRAG_DISTANCE_PX) touchGesture.direction ??= dx > dy ? "horizontal" : "vertical";
  } else if (touchGesture) {
    if (type === "touchend" && !touchGesture.direction) thresholdOverride = touchGesture.value;
    touchGesture = null;
    renderScoreCard();
  }
}

getElement("question-form").addEventListener("submit", (event) => {
  event.preventDefault();
  // Dismiss the on-screen keyboard, which would cover the answer.
  if (hasTouchScreen()) getElement("question").blur();
  submitQuestion(getElement("question").value);
});
for (const exampleButton of getElement("examples").children) {
  exampleButton.addEventListener("click", () => {
    getElement("question").value = exampleButton.textContent;
    submitQuestion(exampleButton.textContent);
  });
}
getElement("threshold").addEventListener("input", handleSliderInput);
for (const eventType of ["touchstart", "touchmove", "touchend", "touchcancel"]) {
  getElement("threshold").addEventListener(eventType, handleSliderTouch, { passive: true });
}
getElement("reset-threshold").addEventListener("click", () => {
  thresholdOverride = null;
  renderScoreCard();
  getElement("threshold").focus(); // The focused button is now hidden.
});
getElement("resubmit").addEventListener("click", () => {
  getElement("threshold").focus({ preventScroll: true });
  submitQuestion(activeQuery.request.question);
});
getElement("request-ungated").addEventListener("click", () => streamUngatedAnswer(activeQuery));
for (const id of ["on-unsure", "probe"]) {
  getElement(id).addEventListener("change", () => {
    selectedValues[id] = getElement(id).value;
    if (id === "probe") thresholdOverride = null;
    renderScoreCard();
  });
}
apiEvents.addEventListener("info", ({ detail }) => handleServerInfo(detail));
