// Helpers that all views share. User text enters the page only as text nodes and attribute values.

/** The revision of the tables that the page displays. */
export const state = { revision: 0, cameras: [] };

/** Creates an element with the given properties. A string among `children` becomes text. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Creates a button. The optional `key` is its keyboard shortcut. */
export function createButton(label, onclick, key) {
  const shortcut = key && [" ", createElement("kbd", {}, key.toUpperCase())];
  const button = createElement("button", { type: "button", onclick }, label, shortcut);
  if (key) button.dataset.key = key;
  return button;
}

export function createNote(text) {
  return createElement("p", { className: "note" }, text);
}

export function createControls(...children) {
  return createElement("div", { className: "controls" }, ...children);
}

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;
}

export function formatPerson(person) {
  if (person === "") return "Unknown";
  if (person === "-1") return "Not people";
  return /^\d+$/.test(person) ? `Person ${person}` : person;
}

export function formatRoute(parameters) {
  return `#${new URLSearchParams(parameters)}`;
}

export function showStatus(message, isError = false) {
  const status = document.getElementById("status");
  status.textContent = message;
  status.className = isError ? "error" : "";
}

/** Returns the JSON response, or throws an Error with the server's message. */
export async function fetchJson(path, parameters = {}, options = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`, options).catch(() => {
    throw new Error("cefl review is not running. Start it again, and open the new address.");
  });
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.error ?? `The request failed with status ${response.status}.`);
  return body;
}

/** Asks main.js to display the current route again. */
export function reloadView() {
  dispatchEvent(new Event("hashchange"));
}

/**
 * Saves a change, passes the server's result to `onSaved`, and reloads the view.
 * Until that is displayed, further changes are ignored: the user has not seen what they apply to.
 */
export async function saveChange(path, fields, onSaved = showStatus) {
  if (document.body.ariaBusy === "true") return;
  document.body.ariaBusy = "true";
  const body = JSON.stringify({ ...fields, revision: state.revision });
  const headers = { "Content-Type": "application/json" };
  try {
    onSaved((await fetchJson(path, {}, { method: "POST", headers, body })).result);
  } catch (error) {
    showStatus(error.message, true);
  }
  reloadView();
}
