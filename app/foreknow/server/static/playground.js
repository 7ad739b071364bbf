// The entry point: selects the view, and handles the page header and the API key, which both views share.

import "./chat.js";
import "./question.js";
import { apiEvents, loadServerInfo, setApiKey } from "./api.js";
import { getElement, renderError } from "./dom.js";

function renderActiveView() {
  const viewName = location.hash === "#chat" ? "chat" : "question";
  for (const element of document.querySelectorAll("[data-view]")) element.hidden = element.dataset.view !== viewName;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = (link.hash.slice(1) || "question") === viewName ? "page" : null;
  }
}

function connectToServer() {
  renderError("");
  loadServerInfo().catch((error) => renderError(error.message));
}

apiEvents.addEventListener("info", ({ detail: serverInfo }) => {
  getElement("shadow-notice").hidden = !serverInfo.routes.shadow;
  getElement("model-name").textContent = serverInfo.model;
});
apiEvents.addEventListener("status", ({ detail: status }) => {
  getElement("api-key-form").hidden = status !== 401;
  if (status === 401) getElement("api-key").focus();
});
getElement("api-key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey(getElement("api-key").value.trim());
  connectToServer();
});
addEventListener("hashchange", renderActiveView);

renderActiveView();
connectToServer();
