// Routing and keyboard shortcuts. The route is a query string in the URL's fragment.

import { fetchJson, reloadView, saveChange, showStatus, state } from "./page.js";
import { renderLink, renderPeople, renderPerson } from "./views.js";
import { renderZones } from "./zones.js";

const VIEWS = new Map([
  ["links", renderLink],
  ["people", renderPeople],
  ["person", renderPerson],
  ["zones", renderZones],
]);
let latestRequest = 0;

async function displayRoute() {
  const route = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const view = VIEWS.has(route.view) ? route.view : "links";
  const request = ++latestRequest;
  document.body.ariaBusy = "true";
  try {
    const data = await fetchJson(view, route);
    if (request !== latestRequest) return;
    Object.assign(state, { revision: data.revision, cameras: data.cameras });
    document.title = `Review: ${data.title}`;
    document.getElementById("title").textContent = data.title;
    document.getElementById("undo").disabled = !data.can_undo;
    document.getElementById("zones-link").hidden = !data.cameras.length;
    for (const link of document.querySelectorAll("nav a")) {
      link.ariaCurrent = link.hash === `#view=${view}` ? "page" : null;
    }
    document.querySelector("main").replaceChildren(...VIEWS.get(view)(data, route).filter(Boolean));
  } catch (error) {
    showStatus(error.message, true);
  }
  if (request === latestRequest) document.body.ariaBusy = "false";
}

addEventListener("hashchange", displayRoute);
addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox], [type=range]), select");
  if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const scope = document.querySelector("dialog[open]") ?? document;
  const buttons = [...scope.querySelectorAll("[data-key]")];
  buttons.find((button) => button.dataset.key === event.key.toLowerCase())?.click();
});
document.getElementById("undo").onclick = () => saveChange("undo", {});
reloadView();
