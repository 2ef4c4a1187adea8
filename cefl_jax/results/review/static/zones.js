// Draws zones, lines and ignored regions on a camera's frame.

import { createButton, createControls, createElement, createNote, formatRoute, saveChange, showStatus } from "./page.js";
import { drawScene, fetchScene } from "./scene.js";

const KINDS = {
  zones: { label: "Zone", colour: "#3ddc97" },
  lines: { label: "Line", colour: "#ffd21e" },
  ignore: { label: "Ignored region", colour: "#ff7a70" },
};

function drawShape({ context, scale }, { kind, name, points }) {
  const scaled = points.map(([x, y]) => [x * scale, y * scale]);
  const path = new Path2D();
  for (const point of scaled) path.lineTo(...point);
  context.strokeStyle = KINDS[kind].colour;
  context.lineWidth = 4;
  if (kind !== "lines") {
    path.closePath();
    context.fillStyle = `${KINDS[kind].colour}40`;
    context.fill(path);
  }
  context.stroke(path);
  context.fillStyle = KINDS[kind].colour;
  for (const [x, y] of scaled) context.fillRect(x - 5, y - 5, 10, 10);
  if (scaled.length) context.fillText(name, scaled[0][0] + 10, Math.max(scaled[0][1] - 10, 20));
}

export function renderZones({ camera, cameras, shapes }) {
  const canvas = createElement("canvas", { className: "editable" });
  const notice = createNote("");
  const cameraSelect = createElement("select", { ariaLabel: "Camera" }, cameras.map((x) => new Option(x, x, false, x === camera)));
  const kind = createElement("select", { name: "kind", ariaLabel: "Kind" }, Object.entries(KINDS).map(([key, x]) => new Option(x.label, key)));
  const name = createElement("input", { name: "shape", required: true, placeholder: "Name", ariaLabel: "Name" });
  const points = [];
  let scene = null;

  function drawCanvas() {
    if (!scene) return;
    const drawing = drawScene(canvas, scene);
    for (const shape of [...shapes, { kind: kind.value, name: "", points }]) drawShape(drawing, shape);
  }

  function removeLastPoint() {
    points.pop();
    drawCanvas();
  }

  fetchScene(camera, 1).then(
    (loaded) => {
      scene = loaded;
      notice.textContent = scene.notice;
      drawCanvas();
    },
    (error) => showStatus(error.message, true),
  );
  canvas.onclick = ({ offsetX, offsetY }) => {
    if (!scene) return;
    const scale = scene.size[0] / canvas.clientWidth;
    points.push([Math.round(offsetX * scale), Math.round(offsetY * scale)]);
    drawCanvas();
  };
  kind.onchange = drawCanvas;
  cameraSelect.onchange = () => (location.hash = formatRoute({ view: "zones", camera: cameraSelect.value }));
  const form = createElement(
    "form", { className: "controls" },
    cameraSelect, kind, name, createElement("button", {}, "Save"), createButton("Remove last point", removeLastPoint),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    saveChange("shape", { camera, kind: kind.value, name: name.value.trim(), points });
  };
  const deleteButtons = shapes.map((shape) =>
    createButton(`Delete ${shape.name}`, () => saveChange("shape", { ...shape, points: null })),
  );
  return [
    createElement("h1", {}, "Zones and lines"),
    createNote("Click the corners of a zone, or the two ends of a line, where people's feet would be."),
    form, canvas, notice, createControls(...deleteButtons),
  ];
}
