// Converts the text of a reply to DOM nodes. Code is the only Markdown that is interpreted.

import { createClaimMark } from "./claims.js";
import { createElement } from "./dom.js";

// A fenced block, whose closing fence may not have arrived yet, or inline code. Backtick fences can't be inline code.
const CODE_PATTERN = new RegExp(
  [
    /^[ \t]*(?<fence>`{3,}(?=[^`\n]*\n)|~{3,}).*\n(?<block>[^]*?)(?:^[ \t]*\k<fence>[`~]*[ \t]*$\n*|(?![^]))/.source,
    /(?<!`)`(?<inline>[^`\n]+)`(?!`)/.source,
  ].join("|"),
  "dgm",
);

/** Return `claims` in text order, with `start` and `end` converted from code points to UTF-16 indices of `text`. */
function convertClaimOffsets(text, claims) {
  const indices = [0];
  for (const character of text) indices.push(indices.at(-1) + character.length);
  const getIndex = (offset) => indices[offset] ?? text.length;
  const converted = claims.map(({ start, end, score }) => ({ start: getIndex(start), end: getIndex(end), score }));
  return converted.toSorted((first, second) => first.start - second.start);
}

/** Return the nodes of `text.slice(start, end)`, with a mark for the part of each claim in that range. */
function createRangeNodes(text, claims, start, end) {
  const nodes = [];
  let index = start;
  for (const claim of claims) {
    const [claimStart, claimEnd] = [Math.max(claim.start, index), Math.min(claim.end, end)];
    if (claimStart >= claimEnd) continue;
    nodes.push(new Text(text.slice(index, claimStart)), createClaimMark(text.slice(claimStart, claimEnd), claim.score));
    index = claimEnd;
  }
  return [...nodes, new Text(text.slice(index, end))];
}

/** Return the nodes of a reply. The offsets of `claims` are code points of `text`, as the API sends them. */
export function createReplyNodes(text, claims) {
  const indexedClaims = convertClaimOffsets(text, claims);
  const createNodes = (start, end) => createRangeNodes(text, indexedClaims, start, end);
  const nodes = [];
  let index = text.length - text.trimStart().length;
  for (const match of text.matchAll(CODE_PATTERN)) {
    const { block, inline } = match.indices.groups;
    const code = createElement("code", {}, ...createNodes(...(block ?? inline)));
    const textEnd = block ? text.slice(0, match.index).trimEnd().length : match.index;
    nodes.push(...createNodes(index, textEnd), block ? createElement("pre", { dir: "ltr" }, code) : code);
    index = match.index + match[0].length;
  }
  return [...nodes, ...createNodes(index, text.trimEnd().length)];
}
