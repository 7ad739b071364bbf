// DOM helpers. Messages, answers and passages are untrusted input: insert them as text only, never as HTML.

export const getElement = (id) => document.getElementById(id);

export const hasTouchScreen = () => matchMedia("(pointer: coarse)").matches;

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Like `parent.replaceChildren`, but keep the unchanged leading nodes, with their focus and text selection. */
export function updateChildren(parent, nodes) {
  const oldNodes = [...parent.childNodes];
  let keptCount = 0;
  while (keptCount < nodes.length && nodes[keptCount].isEqualNode(oldNodes[keptCount] ?? null)) keptCount += 1;
  for (const node of oldNodes.slice(keptCount)) node.remove();
  parent.append(...nodes.slice(keptCount));
}

/** Show `message` in the error banner, or hide the banner if it is empty. */
export function renderError(message) {
  const banner = getElement("error");
  banner.hidden = !message;
  banner.textContent = message;
  if (message) banner.scrollIntoView({ block: "nearest" });
}
