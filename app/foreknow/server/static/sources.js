// Renders a source passage, with the answer highlighted.

import { createElement } from "./dom.js";

/**
 * Split `text` into strings and <mark> elements that highlight `answer`.
 *
 * If `text` does not contain the whole answer, highlight each of its numbers and words of over three characters.
 */
function highlightAnswer(text, answer) {
  const words = answer.split(/[\s,;:]+(?!\d{3}\b)|\s+/).map((word) => word.replace(/^["'“(]+|["'”).!?]+$/g, ""));
  const wordPatterns = words.filter(Boolean).map((word) => word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"));
  const keywordPatterns = wordPatterns.filter((pattern) => pattern.length > 3 || /\d/.test(pattern));
  for (const pattern of [wordPatterns.join("[\\s\\p{P}]+"), keywordPatterns.join("|")].filter(Boolean)) {
    // The capture group puts the matches at the odd indices.
    const segments = text.split(new RegExp(`(?<![\\p{L}\\p{N}])(${pattern})(?![\\p{L}\\p{N}])`, "iu"));
    if (segments.length > 1) {
      return segments.map((segment, index) => (index % 2 ? createElement("mark", { textContent: segment }) : segment));
    }
  }
  return [text];
}

export function createSourceFigure({ title, text, url }, answer) {
  const caption = createElement("figcaption", { className: "small" });
  if (title) caption.append(createElement("cite", { textContent: title }));
  if (/^https?:\/\//i.test(url)) {
    caption.append(createElement("a", { textContent: url, href: url, rel: "noreferrer", target: "_blank" }));
  } else if (url) {
    caption.append(createElement("span", { textContent: url }));
  }
  const quote = createElement("blockquote", { dir: "auto" }, ...highlightAnswer(text, answer));
  return createElement("figure", {}, quote, caption);
}
