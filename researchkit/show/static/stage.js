// Draws the panels of researchkit.show.stage. Text is only ever set as textContent, never as markup.

// A space: points in 3D, projected without perspective and interpolated between frames.
const TINTS = ["#bfd7f5", "#fbd5a5", "#bfe5c3", "#e5c7ea", "#f1e9a0", "#f7c3c3"];

function drawSpace(canvas, space, time, [turn, tilt]) {
  const pen = canvas.getContext("2d"), side = canvas.width, scale = side / space.span;
  const frame = Math.floor(time), next = Math.min(frame + 1, space.frames - 1), fraction = time - frame;
  const mix = (values, stride, offset) => [0, 1, 2].map((axis) =>
    (1 - fraction) * values[frame * stride + offset + axis] + fraction * values[next * stride + offset + axis]);
  const middle = mix(space.middles, 3, 0), point = (n) => mix(space.points, 4 * space.count, 4 * n);
  const stroke = (points, colour, width) => {
    pen.beginPath();
    for (const place of points.length > 1 ? points : [points[0], points[0].map((x) => x + 1e-4 * space.span)]) {
      const [x, y, z] = place.map((value, axis) => value - middle[axis]);
      const up = y * Math.cos(tilt) + (x * Math.sin(turn) - z * Math.cos(turn)) * Math.sin(tilt);
      pen.lineTo(side / 2 + scale * (x * Math.cos(turn) + z * Math.sin(turn)), side / 2 - scale * up);
    }
    Object.assign(pen, {strokeStyle: colour, lineWidth: width * side, lineCap: "round", lineJoin: "round"});
    pen.stroke();
  };
  pen.fillStyle = "#f6f8fb";
  pen.fillRect(0, 0, side, side);
  if (space.floor) {
    const [x, , z] = middle.map((value) => Math.round(2 * value) / 2), flat = ([x, , z]) => [x, 0, z];
    for (let step = -2; step <= 2; step += 0.5) {
      stroke([[x + step, 0, z - 2], [x + step, 0, z + 2]], "#d5dae1", 0.002);
      stroke([[x - 2, 0, z + step], [x + 2, 0, z + step]], "#d5dae1", 0.002);
    }
    const trail = [];
    for (let n = Math.max(frame - 100, 0); n <= frame; n++) {
      trail.push(flat(space.points.subarray(4 * space.count * n)));
    }
    stroke([...trail, flat(point(0))], "#8a93a3", 0.005);
    for (const [joined, , width] of space.lines) stroke(joined.map((n) => flat(point(n))), "#00000012", width);
  }
  for (const [joined, colour, width] of space.lines) stroke(joined.map(point), colour, width);
  for (let n = 0; n < space.count; n++) {
    if (space.points[4 * (frame * space.count + n) + 3]) stroke([point(n)], "#16a34a", 0.025);
  }
}

// Playing, turning and scrubbing a space.
const within = (value, low, high) => Math.max(low, Math.min(value, high));
const floats = (view) => new Float32Array(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));

function space(figure, model) {
  const canvas = add(figure, "canvas"), bar = add(figure, "div", "rk-bar"), button = add(bar, "button");
  const strip = add(bar, "div", "rk-strip"), runs = add(strip, "div", "rk-runs"), now = add(strip, "i");
  let shown, time = 0, playing = true, before = performance.now(), drawn = "";
  let angles = model.get("angles");
  model.on("change:angles", () => (angles = model.get("angles")));
  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointermove = ({buttons, movementX, movementY}) => {
    if (buttons) angles = [angles[0] + movementX / 100, within(angles[1] + movementY / 100, -1.57, 1.57)];
  };
  canvas.onpointerup = () => {
    model.set("angles", angles.map((angle) => +angle.toFixed(2)));
    model.save_changes();
  };
  strip.onpointerdown = strip.onpointermove = ({buttons, clientX}) => {
    const {left, width} = strip.getBoundingClientRect();
    if (buttons) [time, playing] = [within((clientX - left) / width, 0, 1) * (shown.frames - 1), false];
  };
  button.onclick = () => (playing = !playing);
  function tick(clock) {
    if (figure.dataset.gone) return;
    const last = shown.frames - 1, step = playing ? within(clock - before, 0, 200) / 1000 * shown.fps : 0;
    time = shown.first === null && playing && time >= last ? 0 : Math.min(time + step, last);
    before = clock;
    if (drawn !== (drawn = `${time} ${angles}`) && figure.offsetParent) drawSpace(canvas, shown, time, angles);
    if (!figure.offsetParent) drawn = "";
    if (button.title !== (button.title = playing ? "Pause" : "Play")) button.textContent = playing ? "❚❚" : "▶";
    now.style.left = `${(100 * time) / Math.max(last, 1)}%`;
    requestAnimationFrame(tick);
  }
  requestAnimationFrame(tick);
  return (panel) => {
    const streams = panel.first !== null;
    time = !streams ? 0 : shown?.first == null ? panel.frames - 11 : time + shown.first - panel.first;
    time = Math.max(time, 0);
    [shown, drawn] = [{...panel, points: floats(panel.points), middles: floats(panel.middles)}, ""];
    figure.style.width = `${panel.size}px`;
    if (canvas.width !== 2 * panel.size) canvas.width = canvas.height = 2 * panel.size;
    bar.style.display = panel.frames > 1 ? "" : "none";
    runs.replaceChildren();
    panel.runs.forEach(([text, count], place) => {
      const run = add(runs, "span");
      run.textContent = run.title = text;
      Object.assign(run.style, {flex: `${count} 0 0`, background: TINTS[place % TINTS.length]});
    });
  };
}

// Each kind of panel builds its elements once, and returns a function that updates them.
const add = (parent, tag, className = "") =>
  parent.appendChild(Object.assign(document.createElement(tag), {className}));

function still(figure, model, place) {
  const image = add(figure, "img");
  image.onclick = ({offsetX, offsetY}) => model.send([...place, offsetX / image.width, offsetY / image.height]);
  return (panel) => {
    [image.src, image.alt, figure.style.width] = [panel.source, panel.title, `${panel.width}px`];
    image.style.imageRendering = panel.smooth ? "auto" : "pixelated";
    image.style.cursor = panel.click ? "crosshair" : "";
  };
}

function table(figure) {
  const element = add(figure, "table");
  return ({rows}) => {
    element.replaceChildren();
    rows.forEach((cells, n) => {
      const row = add(element, "tr");
      for (const cell of cells) add(row, n || rows.length === 1 ? "td" : "th").textContent = cell;
    });
  };
}

function legend(figure) {
  const line = add(figure, "div", "rk-legend");
  return ({entries}) => {
    line.replaceChildren();
    for (const [text, colour] of entries) {
      const entry = add(line, "span");
      add(entry, "i").style.background = colour;
      entry.append(text);
    }
  };
}

function render({model, el}) {
  const title = add(el, "div", "rk-title"), page = add(el, "div", "rk-stage");
  const message = add(el, "pre", "rk-message"), box = add(el, "div", "rk-notice");
  const notice = add(box, "pre"), dismiss = add(box, "button");
  [dismiss.textContent, dismiss.onclick] = ["Dismiss", () => (model.set("notice", ""), model.save_changes())];
  const clear = () => page.querySelectorAll("figure").forEach((figure) => (figure.dataset.gone = "yes"));
  // Whatever plays in the kernel goes on only while it hears this. JupyterLab can leave a cleared view alive.
  const seen = () => el.isConnected && model.send("seen"), placed = new ResizeObserver(seen);
  let layout, updates = [];
  function show() {
    const rows = model.get("rows");
    if (layout !== (layout = JSON.stringify(rows.map((row) => row.map((panel) => panel.kind))))) {
      clear();
      page.replaceChildren();
      updates = rows.flatMap((row, r) => {
        const line = add(page, "div", "rk-row");
        return row.map((panel, c) => {
          const figure = add(line, "figure"), caption = add(figure, "figcaption");
          return [caption, {still, table, space, legend}[panel.kind](figure, model, [r, c])];
        });
      });
    }
    rows.flat().forEach((panel, n) => {
      updates[n][0].textContent = updates[n][0].title = panel.title;
      updates[n][1](panel);
    });
    seen();
  }
  function say() {
    title.textContent = model.get("title");
    message.textContent = model.get("message");
    // Writing the same text again would end a selection in it.
    if (notice.textContent !== model.get("notice")) notice.textContent = model.get("notice");
    box.style.display = notice.textContent ? "" : "none";
    message.classList.toggle("rk-error", model.get("failed"));
    page.classList.toggle("rk-busy", model.get("busy"));
  }
  model.on("change:rows", show);
  model.on("change:message change:failed change:busy change:title change:notice", say);
  show();
  say();
  placed.observe(page);
  return () => (clear(), placed.disconnect());
}
export default {render};
