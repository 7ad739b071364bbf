// The buttons that mark a reply as right or wrong, through POST /feedback.

import { apiEvents, sendFeedback } from "./api.js";
import { createElement } from "./dom.js";

let serverHasLog = false;
apiEvents.addEventListener("info", ({ detail: serverInfo }) => {
  serverHasLog = serverInfo.routes.log;
});

/** Return the elements to show below a complete reply: none for an abstention, or if the server has no log. */
export function createFeedbackElements({ id, action }) {
  if (!serverHasLog || action === "abstained") return [];
  const statusElement = createElement("span", { ariaLive: "polite" });
  let pendingRequest = Promise.resolve(); // Requests are sequential, so that the last click is the last stored mark.

  async function submitMark(button, isCorrect) {
    if (button.ariaPressed === "true") return;
    try {
      await sendFeedback(id, isCorrect);
      for (const otherButton of buttons) otherButton.ariaPressed = String(otherButton === button);
      statusElement.textContent = `Marked as ${button.textContent.toLowerCase()}.`;
      statusElement.className = "";
    } catch (error) {
      statusElement.textContent = `Not saved. ${error.message}`;
      statusElement.className = "error";
    }
  }

  const buttons = [true, false].map((isCorrect) => {
    const button = createElement("button", { type: "button", ariaPressed: "false" }, isCorrect ? "Right" : "Wrong");
    button.addEventListener("click", () => {
      pendingRequest = pendingRequest.then(() => submitMark(button, isCorrect));
    });
    return button;
  });
  const properties = { className: "feedback small", role: "group", ariaLabel: "Mark this answer" };
  return [createElement("div", properties, "This answer is", ...buttons, statusElement)];
}
