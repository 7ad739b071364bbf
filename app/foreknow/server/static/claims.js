// Renders claims: their highlight, the legend, and the tooltip with the score.

import { createElement, getElement } from "./dom.js";
import { formatProbability } from "./format.js";

// In descending order. Each level has its own color and its own underline style.
const SCORE_LEVELS = [
  { minScore: 0.8, name: "high", label: "Likely correct", range: "0.8 or more" },
  { minScore: 0.5, name: "medium", label: "Uncertain", range: "0.5 to 0.8" },
  { minScore: 0, name: "low", label: "Likely false", range: "below 0.5" },
];
const TOOLTIP_MARGIN_PX = 6;

export function createClaimMark(text, score) {
  const { name, label } = SCORE_LEVELS.find(({ minScore }) => score >= minScore);
  const nextLevel = SCORE_LEVELS.findLast(({ minScore }) => score < minScore);
  const mark = createElement("mark", { className: `claim ${name}`, tabIndex: 0 }, text);
  mark.setAttribute("aria-description", `${label}: score ${formatProbability(score, nextLevel?.minScore)}`);
  return mark;
}

export function createLegendItems() {
  const items = SCORE_LEVELS.map(({ name, label, range }) =>
    createElement("span", {}, createElement("span", { className: `claim ${name}` }, label), ` ${range}`),
  );
  return [...items, createElement("span", {}, "Unmarked text has no score.")];
}

/** Show the score of `target` above it. If `target` is not a claim, hide the tooltip. */
function renderTooltip(target) {
  const tooltip = getElement("claim-tooltip");
  const mark = target?.closest("mark.claim");
  tooltip.hidden = !mark;
  if (!mark) return;
  tooltip.textContent = mark.getAttribute("aria-description");
  tooltip.style.left = "0"; // Its width depends on the space to its right.
  const [firstLine] = mark.getClientRects();
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - TOOLTIP_MARGIN_PX;
  tooltip.style.left = `${scrollX + Math.max(TOOLTIP_MARGIN_PX, Math.min(firstLine.left, maxLeft))}px`;
  tooltip.style.top = `${scrollY + firstLine.top - tooltip.offsetHeight - TOOLTIP_MARGIN_PX}px`;
}

/** Show the tooltip while a claim in `container` is hovered, focused or tapped. */
export function addTooltipListeners(container) {
  for (const eventType of ["focusin", "click"]) {
    container.addEventListener(eventType, ({ target }) => renderTooltip(target));
  }
  container.addEventListener("mouseover", ({ target }) => {
    renderTooltip(target.closest("mark.claim") ?? document.activeElement);
  });
  container.addEventListener("mouseout", () => renderTooltip(document.activeElement));
  container.addEventListener("focusout", () => renderTooltip(null));
  addEventListener("resize", () => renderTooltip(document.activeElement));
  addEventListener("keydown", ({ key }) => key === "Escape" && renderTooltip(null));
}
