// Draws lines over steps as a picture with axes. charts.js lets the reader point at it.
// A line is {label, color, isHeldOut, points: [[step, value], ...]}.

const PLOT_HEIGHT = 168;
const CHARACTER_WIDTH = 7; // of an axis label, at most
const DOT_RADIUS = 3.5;
const SMOOTH_FROM = 40; // points in view

/** About `count` round numbers that span `low` to `high`, at least `smallestGap` apart. */
function ticks(low, high, count, smallestGap = 0) {
  const rough = Math.max((high - low) / count, smallestGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  const last = Math.ceil(high / gap - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

function valueTicks(low, high) {
  if (high - low > 1e-4 * Math.abs(high)) return ticks(low, high, 4);
  const constant = Number(high.toPrecision(4)); // rounding noise is drawn as the constant that it is
  return constant ? ticks(Math.min(constant, 0), Math.max(constant, 0), 4) : [0, 0.5, 1];
}

/** The labels of the value axis. If one needs an exponent, all get one. */
function valueLabels(levels, format) {
  const isTiny = format === number && levels.some((level) => level && Math.abs(level) < 1e-3);
  return levels.map((level) => (isTiny && level ? Number(level.toPrecision(6)).toExponential() : format(level, 6)));
}

/** The lowest or the highest point of several lines, as {line, step, value}. `sign` is 1 for the lowest. */
function extreme(lines, sign) {
  const ofEach = lines.map((line) => {
    const [step, value] = least(line.points, (point) => sign * point[1]);
    return { line, step, value };
  });
  ofEach.sort((a, b) => a.step - b.step); // of equal values, the earliest counts
  return least(ofEach, ({ value }) => sign * value);
}

/** How many steps a running mean reaches to each side, or 0 for none. One number serves all lines of a chart. */
function meanReach(lines) {
  const training = lines.filter((line) => !line.isHeldOut && line.points.length > 1);
  if (!training.some((line) => line.points.length >= SMOOTH_FROM)) return 0;
  const spans = training.map(({ points }) => points.at(-1)[0] - points[0][0]);
  const forLongest = Math.ceil(Math.max(...spans) / 50);
  const forShortest = Math.ceil(Math.min(...spans) / 5); // more would flatten it
  return Math.min(forLongest, forShortest);
}

function runningMean(points, reach) {
  let start = 0;
  let end = 0;
  return points.map(([step]) => {
    while (end < points.length && points[end][0] <= step + reach) end += 1;
    while (points[start][0] < step - reach) start += 1;
    // Summed anew each time: in a running total, one huge spike would leave its rounding error for good.
    let total = 0;
    for (let index = start; index < end; index += 1) total += points[index][1];
    return [step, total / (end - start)];
  });
}

/** Of the points in each column of pixels, the lowest and the highest. A long line is quick to draw, spikes and all. */
function thinned(points, x) {
  const kept = [];
  let start = 0;
  while (start < points.length) {
    const column = Math.round(x(points[start][0]));
    let end = start + 1;
    while (end < points.length && Math.round(x(points[end][0])) === column) end += 1;
    const inColumn = points.slice(start, end);
    const ends = [least(inColumn, ([, value]) => value), least(inColumn, ([, value]) => -value)];
    kept.push(...distinct(ends).sort((a, b) => a[0] - b[0]));
    start = end;
  }
  return kept;
}

/**
 * Where everything lies in a picture of this width, of the steps `from` to `to`. Null if no line has a point there.
 * Its `lines` hold only the points in view, and `x` and `y` turn a step and a value into pixels.
 */
function layOut(allLines, [from, to], width, format) {
  const isInView = ([step]) => from <= step && step <= to;
  const cut = allLines.map((line) => ({ ...line, points: line.points.filter(isInView) }));
  const lines = cut.filter((line) => line.points.length);
  if (!lines.length) return null;
  const lowest = extreme(lines, 1);
  const highest = extreme(lines, -1);
  const levels = valueTicks(lowest.value, highest.value);
  const labels = valueLabels(levels, format);
  const left = 14 + CHARACTER_WIDTH * Math.max(...labels.map((label) => label.length));
  const right = width - 8;
  const top = 8;
  const bottom = PLOT_HEIGHT - 22;
  const x = (step) => left + ((right - left) * (step - from)) / (to - from);
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const stepAt = (pixel) => from + ((to - from) * (clamp(pixel, left, right) - left)) / (right - left);
  return { lines, lowest, highest, levels, labels, from, to, width, left, right, top, bottom, x, y, stepAt };
}

function axes({ levels, labels, from, to, width, left, right, x, y }) {
  const level = (value, index) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, labels[index]),
  ];
  function stepLabel(step) {
    const half = (CHARACTER_WIDTH * whole(step).length) / 2;
    const middle = clamp(x(step), half, width - half); // the last one moves in, rather than being clipped
    return svg("text", { class: "step", x: middle, y: PLOT_HEIGHT - 4, "text-anchor": "middle" }, whole(step));
  }
  const room = 1.3 * CHARACTER_WIDTH * whole(to).length + 4;
  const count = clamp(Math.floor((right - left) / room), 2, 6);
  const steps = ticks(from, to, count, 1).filter((step) => from <= step && step <= to);
  return [levels.map(level), steps.map(stepLabel)];
}

/** One line: dashed with dots if it is held out, and else faint under its running mean if that has a `reach`. */
function lineMarks(line, { x, y, left, right }, reach) {
  function path(points, kind) {
    const places = thinned(points, x).map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`);
    return svg("path", { d: `M${places.join("L")}`, class: kind });
  }
  const dot = ([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: DOT_RADIUS });
  const hasRoomForDots = line.points.length * 1.5 * DOT_RADIUS <= right - left;
  const hasDots = line.points.length === 1 || (line.isHeldOut && hasRoomForDots);
  const isSmoothed = reach > 0 && !line.isHeldOut;
  return svg(
    "g",
    { style: `color: ${line.color}` },
    isSmoothed && path(line.points, "raw"),
    path(isSmoothed ? runningMean(line.points, reach) : line.points, line.isHeldOut ? "line held-out" : "line"),
    hasDots && line.points.map(dot),
  );
}

function picture(layout, reach) {
  const attributes = { width: layout.width, height: PLOT_HEIGHT, "aria-hidden": "true" };
  return svg(
    "svg",
    attributes,
    axes(layout),
    layout.lines.map((line) => lineMarks(line, layout, reach)),
  );
}
