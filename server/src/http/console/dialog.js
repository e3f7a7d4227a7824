// Asks before anything is changed, and says what came of it.

import { button, h } from "./dom.js";

const NOTICE_MS = 12_000;
let fading;

function announce(text) {
  const notice = Object.assign(document.getElementById("notice"), { textContent: text, hidden: false });
  clearTimeout(fading);
  fading = setTimeout(() => (notice.hidden = true), NOTICE_MS);
}

export function field(label, name, attributes = {}) {
  return h("label", {}, label, h(attributes.rows ? "textarea" : "input", { name, spellcheck: "false", ...attributes }));
}

/** `act` gets the fields' values, and returns what to announce. If it fails, the dialog stays and says why. */
export function ask({ title, verb, tone = "primary", content, act }) {
  const failure = h("p", { class: "danger", role: "alert", hidden: true });
  const confirm = h("button", { class: tone }, verb);
  async function submit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      announce(await act(Object.fromEntries(new FormData(event.target))));
      dialog.close();
      document.dispatchEvent(new Event("changed"));
    } catch (error) {
      Object.assign(failure, { textContent: error.message, hidden: false });
      if (!dialog.open) announce(error.message);
    }
    confirm.disabled = false;
  }
  const footer = h("footer", {}, button("Cancel", () => dialog.close()), confirm);
  const form = h("form", { submit }, h("h2", {}, title), content, failure, footer);
  const dialog = h("dialog", { "aria-label": title, close: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
