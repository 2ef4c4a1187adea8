// The scene around a track: a frame with its boxes, and playback.

import { createButton, createControls, createElement, createNote, fetchJson, formatPerson, saveChange } from "./page.js";

const CANVAS_WIDTH = 1280; // Pixels.
const DEFAULT_FPS = 25; // For a track without times.

/** Returns a frame's size, boxes and image. Without footage, `notice` replaces the image. */
export async function fetchScene(camera, frame) {
  const scene = await fetchJson(`scene/${frame}`, { camera });
  if (scene.notice) return scene;
  const image = Object.assign(new Image(), { src: `frame/${frame}?${new URLSearchParams({ camera })}` });
  return image.decode().then(() => ({ ...scene, image }), () => ({ ...scene, notice: `Frame ${frame} cannot be read.` }));
}

/** Draws the scene, and returns the context and the canvas pixels per frame pixel. */
export function drawScene(canvas, { size: [width, height], image, boxes }, selectedTrack) {
  const scale = CANVAS_WIDTH / Math.max(width, height);
  Object.assign(canvas, { width: width * scale, height: height * scale });
  const context = canvas.getContext("2d");
  if (image) context.drawImage(image, 0, 0, canvas.width, canvas.height);
  context.font = "bold 20px system-ui, sans-serif";
  for (const { index, person, box } of boxes) {
    const [x, y, w, h] = box.map((value) => value * scale);
    context.strokeStyle = context.fillStyle = index === selectedTrack ? "#ffd21e" : "#8fd3ff";
    context.lineWidth = index === selectedTrack ? 5 : 2;
    context.strokeRect(x, y, w, h);
    context.fillText(formatPerson(person), x, Math.max(y - 8, 20));
  }
  return { context, scale };
}

/** Opens the dialog at `frame` of `track`. Playback drops frames to keep to real time. */
export function openScene(track, frame, shouldPlay = false) {
  const dialog = document.getElementById("scene");
  const [first, last] = track.frames;
  const fps = (last - first) / (track.seconds[1] - track.seconds[0]) || DEFAULT_FPS;
  const canvas = createElement("canvas");
  const note = createNote("Reading the footage…");
  const slider = createElement("input", { type: "range", min: first, max: last, value: frame, ariaLabel: "Frame" });
  let displayedFrame = null;
  let playback = null;

  function togglePlayback() {
    const start = slider.valueAsNumber < last ? slider.valueAsNumber : first;
    playback = playback ? null : { start, time: performance.now() };
  }

  function cutTrack() {
    dialog.close();
    saveChange("cut", { track: track.index, frame: displayedFrame });
  }

  async function updateCanvas() {
    while (dialog.open && canvas.isConnected) {
      if (playback) slider.value = playback.start + Math.floor((fps * (performance.now() - playback.time)) / 1000);
      const target = slider.valueAsNumber;
      if (target === last) playback = null;
      if (target !== displayedFrame) {
        const scene = await fetchScene(track.camera, target);
        drawScene(canvas, scene, track.index);
        note.textContent = `${track.camera}, track ${track.track}, frame ${target}. ${scene.notice}`;
        displayedFrame = target;
        if (shouldPlay) togglePlayback();
        shouldPlay = false;
      }
      await new Promise(requestAnimationFrame);
    }
  }

  slider.oninput = () => (playback = null);
  const controls = createControls(
    createButton("Play or pause", togglePlayback, "p"), slider, createButton("Cut here", cutTrack), createButton("Close", () => dialog.close()),
  );
  dialog.replaceChildren(canvas, note, controls);
  dialog.showModal();
  updateCanvas().catch((error) => (note.textContent = error.message));
}
