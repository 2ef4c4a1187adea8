// The link queue, the list of people, and one person's page. Each returns the children of <main>.

import {
  createButton, createControls, createElement, createNote, formatCount, formatPerson, formatRoute,
  saveChange, showStatus, state,
} from "./page.js";
import { openScene } from "./scene.js";

function createCrop(hash) {
  return createElement("img", { src: `crop/${hash}`, alt: "crop", loading: "lazy" });
}

function createThumbnails(hashes) {
  return createElement("div", { className: "crops small" }, hashes.map(createCrop));
}

function createPersonLink(person) {
  return createElement("a", { href: formatRoute({ view: "person", person }) }, formatPerson(person));
}

function formatTrack(track) {
  return [track.camera, `track ${track.track}`, track.time].filter(Boolean).join(", ");
}

/** Creates a track's crops, each of which opens its scene, with optional cut buttons between. */
function createTrackCrops(track, canCut) {
  const children = track.crops.flatMap(({ hash, frame }, position) => {
    let crop = createCrop(hash);
    if (state.cameras.length) {
      crop = Object.assign(createButton(crop, () => openScene(track, frame)), { title: "Show the scene" });
    }
    if (!canCut || !position || frame === null) return [crop];
    const cut = createButton("cut", () => saveChange("cut", { track: track.index, frame }));
    return [Object.assign(cut, { className: "cut", title: `Someone else from frame ${frame} on` }), crop];
  });
  return createElement("div", { className: "crops" }, children);
}

function createPager({ page, page_count: pageCount }, route) {
  const createPageButton = (label, target) =>
    Object.assign(createButton(label, () => (location.hash = formatRoute({ ...route, page: target }))), {
      disabled: target < 0 || target >= pageCount,
    });
  const position = `Page ${page + 1} of ${pageCount}`;
  return pageCount > 1 && createControls(createPageButton("Previous", page - 1), position, createPageButton("Next", page + 1));
}

export function renderLink(data, route) {
  if (!data.tracks) {
    const note = data.has_links ? "Every candidate is decided." : "This result has no candidate links.";
    return [createElement("h1", {}, "No links to review"), createNote(`${note} See People for other corrections.`)];
  }
  const [first, second] = data.tracks;
  const saveAnswer = (isSame) => saveChange("answer", { first: first.index, second: second.index, is_same: isSame });
  const skipLink = () => (location.hash = formatRoute({ view: "links", skip: Number(route.skip ?? 0) + 1 }));
  const cards = data.tracks.map((track) =>
    createElement(
      "section", { className: "card" },
      createElement("h2", {}, createPersonLink(track.person)),
      createNote(formatTrack(track)),
      createTrackCrops(track, false),
      track.other_crops.length > 0 && [createNote("Their other tracks"), createThumbnails(track.other_crops)],
    ),
  );
  return [
    createElement("h1", {}, "Is this one person?"),
    createNote(
      `Now ${first.person === second.person ? "one person" : "two people"}. The model gives ` +
        `${Math.round(100 * data.probability)}% for one. ${formatCount(data.open_count, "link")} left.`,
    ),
    createControls(
      createButton("Same", () => saveAnswer(true), "y"),
      createButton("Different", () => saveAnswer(false), "n"),
      createButton("Skip", skipLink, "s"),
    ),
    createElement("div", { className: "pair" }, cards),
  ];
}

export function renderPeople(data, route) {
  const query = createElement("input", { type: "search", value: route.query ?? "", placeholder: "ID or name", ariaLabel: "ID or name" });
  query.onchange = () => (location.hash = formatRoute({ view: "people", query: query.value }));
  const cards = data.people.map((entry) =>
    createElement(
      "section", { className: "card" },
      createElement("h2", {}, createPersonLink(entry.person)),
      createNote(formatCount(entry.track_count, "track")),
      createThumbnails(entry.crops),
    ),
  );
  return [
    createElement("h1", {}, formatCount(data.person_count, "person", "people")),
    createControls(query),
    createElement("div", { className: "people" }, cards),
    createPager(data, route),
  ];
}

export function renderPerson(data, route) {
  const heading = createElement("h1", {}, formatPerson(route.person));
  if (!data.total) return [heading, createNote("No track has this person.")];
  const selection = new Set();
  const assignTracks = (person) => {
    const tracks = selection.size ? [...selection] : data.indices;
    saveChange("assign", { tracks, person }, (savedPerson) => {
      showStatus(`${formatCount(tracks.length, "track")} saved as ${formatPerson(savedPerson)}.`);
      if (tracks.length === data.total) history.replaceState(null, "", formatRoute({ view: "person", person: savedPerson }));
    });
  };
  const name = createElement("input", { name: "person", required: true, placeholder: "Name, or ID to merge with", ariaLabel: "Name or ID", size: 24 });
  const splitButton = Object.assign(createButton("Split off", () => assignTracks(null)), { disabled: true });
  const scope = createElement("span", { className: "note" }, "Applies to all tracks");
  const form = createElement(
    "form", { className: "controls" },
    name, createElement("button", {}, "Name or merge"), splitButton, createButton("Not a person", () => assignTracks("-1")), scope,
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    assignTracks(name.value);
  };
  const cards = data.tracks.map((track) => {
    const checkbox = createElement("input", { type: "checkbox" });
    checkbox.onchange = () => {
      if (checkbox.checked) selection.add(track.index);
      else selection.delete(track.index);
      splitButton.disabled = !selection.size;
      scope.textContent = `Applies to ${selection.size ? formatCount(selection.size, "selected track") : "all tracks"}`;
    };
    return createElement(
      "section", { className: "card track" },
      createControls(
        createElement("label", {}, checkbox, ` ${formatTrack(track)}`),
        state.cameras.length > 0 && createButton("Play", () => openScene(track, track.frames[0], true)),
      ),
      createTrackCrops(track, true),
    );
  });
  return [heading, createNote(formatCount(data.total, "track")), form, ...cards, createPager(data, route)];
}
