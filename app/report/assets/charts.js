// Charts that can be read and zoomed with a mouse, a finger or the keyboard. All of them show the same steps.

const LAST_STEP = Math.max(1, ...runs.flatMap((run) => Object.values(run.metrics).map((points) => points.at(-1)[0])));
const MOUSE_REACH = 4; // pixels
const FINGER_REACH = 10;
const SHORTEST_DRAG = 8;

const charts = new WeakMap(); // by their `.plot` elements
let lastReadStep = null; // zooming in keeps it in view

/** The first and the last step that the charts show. */
function shownSteps() {
  const ends = [chosenCount("from") ?? 0, chosenCount("to") ?? LAST_STEP];
  const from = Math.min(...ends, LAST_STEP - 1);
  return [from, clamp(Math.max(...ends), from + 1, LAST_STEP)];
}

function showSteps(from, to) {
  remember({ from: from > 0 ? from : null, to: to < LAST_STEP ? to : null });
  drawCharts();
}

/** Shows `factor` times as many steps, around the one that was last read, or else around the middle. */
function zoom(factor) {
  const [from, to] = shownSteps();
  const isInView = lastReadStep != null && from <= lastReadStep && lastReadStep <= to;
  const middle = isInView ? lastReadStep : (from + to) / 2;
  const span = Math.min(Math.max(Math.round(factor * (to - from)), 2), LAST_STEP);
  const start = clamp(Math.round(middle - span / 2), 0, LAST_STEP - span);
  showSteps(start, start + span);
}

const zoomIn = () => zoom(1 / 4);
const zoomOut = () => zoom(4);
const showAllSteps = () => showSteps(0, LAST_STEP);
const ZOOM_KEYS = { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: showAllSteps };

/** The bar that chooses the steps and the smoothing of all charts. */
function chartControls() {
  const first = stepField("from", "First step", drawCharts);
  const last = stepField("to", "Last step", drawCharts);
  let shown = [];
  document.addEventListener("chartsdrawn", () => {
    const steps = shownSteps();
    const isNew = steps.join() !== shown.join();
    shown = steps;
    // A phone's keyboard resizes the window, and so redraws the charts. That must not undo what is being typed.
    [first, last].forEach((field, index) => {
      if (isNew || field !== document.activeElement) field.value = steps[index];
    });
  });
  const styles = [
    ["mean", "Smoothed"],
    ["raw", "Raw"],
  ];
  return el(
    "div.chart-controls",
    el("span.range", el("span.word", "Steps"), first, "to", last),
    button("+", zoomIn, { "aria-label": "Zoom in", title: "Zoom in" }),
    button("−", zoomOut, { "aria-label": "Zoom out", title: "Zoom out" }),
    button("All", showAllSteps, { "aria-label": "All steps", title: "All steps" }),
    menu("lines", "Lines", styles, drawCharts),
  );
}

function chartHelp() {
  return el(
    "p.note",
    { id: "chart-help" },
    el("span.for-mouse", "Drag across a chart to zoom, and double-click to undo. "),
    el("span.for-touch", "Drag along a chart to read it. + then zooms in on that step. "),
    el("span.for-mouse", "Keys: ← → a step, with Shift a spike or held-out point; H highest, L lowest; + − 0 zoom."),
  );
}

/** A card with a chart. It is drawn by `drawCharts`, once the page has given it a width. */
function chart(title, note, lines, format = number) {
  return new Chart(title, note, lines, format).card;
}

/** Draws the charts that are on the page and not up to date. */
function drawCharts() {
  const widths = [...document.querySelectorAll(".plot")].map((plot) => [plot, plot.clientWidth]);
  for (const [plot, width] of widths) if (width) charts.get(plot).draw(width);
  document.dispatchEvent(new Event("chartsdrawn"));
}

class Chart {
  constructor(title, note, lines, format) {
    this.lines = lines;
    this.format = format;
    this.layout = null;
    this.drawnFor = null; // the width and the choices of the picture
    this.step = null; // whose values are shown
    this.spokenStep = null; // from which the keys go on, also while no values are shown
    this.dragStart = null; // the x at which the mouse was pressed
    this.tip = el("div.tip");
    this.cursor = svg("g", { class: "cursor" });
    this.legend = el("div.legend");
    this.extremes = el("p.extremes");
    // As a slider, it gets the arrow keys from a screen reader, which then speaks the step's values.
    this.plot = el("div.plot", {
      tabindex: 0,
      role: "slider",
      "aria-label": `${title} by step`,
      "aria-describedby": "chart-help",
      focus: () => this.read(this.spokenStep),
      blur: () => this.read(null),
      keydown: (event) => this.onKey(event),
      pointerdown: (event) => this.onPress(event),
      pointermove: (event) => this.onMove(event),
      pointerup: (event) => this.onRelease(event),
      pointerleave: (event) => this.onLeave(event),
      pointercancel: () => this.onCancel(),
      dblclick: showAllSteps,
    });
    charts.set(this.plot, this);
    const caption = el("figcaption", el("h3", title), Boolean(note) && el("p", note));
    this.card = el("figure.card", caption, this.plot, this.legend, this.extremes);
  }

  draw(width) {
    const wanted = [width, ...shownSteps(), chosenText("lines")].join();
    if (wanted === this.drawnFor) return;
    this.drawnFor = wanted;
    this.layout = layOut(this.lines, shownSteps(), width, this.format);
    if (!this.layout) {
      replace(this.plot, el("div.absent", "No values at these steps"));
      replace(this.legend);
      replace(this.extremes);
      fill(this.plot, { "aria-valuetext": "No values at these steps" });
      return;
    }
    const { lowest, highest, from, to } = this.layout;
    const isConstant = lowest.value === highest.value;
    const reach = chosenText("lines") === "raw" || isConstant ? 0 : meanReach(this.layout.lines);
    replace(this.plot, fill(picture(this.layout, reach), {}, [this.cursor]), this.tip);
    replace(this.legend, this.keys(reach));
    replace(
      this.extremes,
      isConstant ? this.constantText() : [this.extremeText("Max", highest), this.extremeText("Min", lowest)],
    );
    fill(this.plot, { "aria-valuemin": from, "aria-valuemax": to });
    const nearest = least(stepsOf(this.layout.lines), (step) => Math.abs(step - (this.step ?? to)));
    this.speak(nearest);
    this.read(this.step == null ? null : nearest);
  }

  /** The legend's entries. */
  keys(reach) {
    const key = (line) =>
      el("span", el(line.isHeldOut ? "i.held-out" : "i", { style: `color: ${line.color}` }), line.label);
    const smoothing = el("span.smoothing", `Bold: running mean of ${whole(2 * reach + 1)} steps`);
    return [this.layout.lines.filter((line) => line.label).map(key), reach > 0 && smoothing];
  }

  extremeText(name, { line, step, value }) {
    const mark = this.lines.length > 1 && fill(swatch(line.color), { role: "img", "aria-label": line.label });
    return el("span", mark, `${name} `, el("b", this.format(value, 4)), ` at step ${whole(step)}`);
  }

  constantText() {
    const steps = stepsOf(this.layout.lines);
    const when = steps.length > 1 ? " throughout" : ` at step ${whole(steps[0])}`;
    return el("span", el("b", this.format(this.layout.highest.value, 4)), when);
  }

  /** Each line that has a value at a step, with that value. */
  valuesAt(step) {
    const all = this.layout.lines.map((line) => ({ line, value: line.points.find(([other]) => other === step)?.[1] }));
    return all.filter(({ value }) => value != null);
  }

  /** Tells screen readers the values of a step. */
  speak(step) {
    this.spokenStep = step;
    const values = this.valuesAt(step).map(({ line, value }) => `${line.label} ${this.format(value, 4)}`.trim());
    fill(this.plot, { "aria-valuenow": step, "aria-valuetext": `Step ${whole(step)}: ${values.join("; ")}` });
  }

  /** Shows the values of a step, or none for null. */
  read(step) {
    this.step = step;
    replace(this.cursor);
    replace(this.tip);
    if (step == null || !this.layout) return;
    const { x, y, top, bottom } = this.layout;
    const values = this.valuesAt(step);
    const ring = ({ line, value }) =>
      svg("circle", { cx: x(step), cy: y(value), r: 4.5, style: `color: ${line.color}` });
    const row = ({ line, value }) =>
      el("div", swatch(line.color), el("span", line.label), el("b", this.format(value, 4)));
    replace(this.cursor, svg("line", { x1: x(step), x2: x(step), y1: top, y2: bottom }), values.map(ring));
    replace(this.tip, el("b", `Step ${whole(step)}`), values.map(row));
    this.tip.classList.toggle("below", this.plot.getBoundingClientRect().top < this.tip.offsetHeight);
    this.speak(step);
  }

  placeOf(event) {
    const box = this.plot.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top };
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return; // those are the browser's
    if (event.key === "Escape") return this.read(null);
    if (event.key in ZOOM_KEYS) {
      lastReadStep = this.step;
      ZOOM_KEYS[event.key]();
      event.preventDefault();
      return;
    }
    const step = this.layout && keyedStep(this.layout, this.spokenStep, event);
    if (step == null) return;
    lastReadStep = step;
    this.read(step);
    event.preventDefault();
  }

  onPress(event) {
    if (event.button !== 0) return;
    this.plot.setPointerCapture(event.pointerId);
    // With the focus, a finger's last values stay until the reader turns to something else.
    this.plot.focus({ preventScroll: true, focusVisible: false });
    this.dragStart = event.pointerType === "mouse" ? this.placeOf(event).x : null;
    this.onMove(event);
    lastReadStep = this.step;
  }

  onMove(event) {
    if (!this.layout) return;
    const place = this.placeOf(event);
    const isMouse = event.pointerType === "mouse";
    this.read(pointedStep(this.layout, place, isMouse ? MOUSE_REACH : FINGER_REACH));
    if (!isMouse) lastReadStep = this.step;
    if (this.dragStart == null) return;
    const { left, right, top, bottom } = this.layout;
    const ends = [this.dragStart, place.x].map((pixel) => clamp(pixel, left, right));
    this.cursor.append(
      svg("rect", { x: Math.min(...ends), width: Math.abs(ends[1] - ends[0]), y: top, height: bottom - top }),
    );
  }

  /** A drag of the mouse zooms to the steps that it has covered. */
  onRelease(event) {
    const start = this.dragStart;
    const end = this.placeOf(event).x;
    this.dragStart = null;
    if (start == null || !this.layout || Math.abs(end - start) < SHORTEST_DRAG) return;
    const from = Math.floor(this.layout.stepAt(Math.min(start, end)));
    const to = Math.ceil(this.layout.stepAt(Math.max(start, end)));
    this.read(null);
    if (from < to) showSteps(from, to);
  }

  onLeave(event) {
    if (event.pointerType === "mouse") this.read(null);
  }

  /** The finger has turned out to scroll the page. */
  onCancel() {
    this.dragStart = null;
    this.read(null);
  }
}
