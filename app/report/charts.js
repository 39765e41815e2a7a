// Line charts over steps. A line is {label, color, points: [[step, value], ...], isHeldOut}.

const CHART_HEIGHT = 168;
const SMOOTH_FROM = 40; // points

function ticks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, index) => (first + index) * gap);
}

function valueTicks(lines) {
  const values = lines.flatMap((line) => line.points.map(([, value]) => value));
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  if (high - low > 1e-4 * Math.abs(high)) return ticks(low, high, 4);
  const constant = Number(high.toPrecision(4)); // rounding noise is drawn as the constant that it is
  return constant ? ticks(Math.min(constant, 0), Math.max(constant, 0), 4) : [0, 0.5, 1];
}

function smoothed(points) {
  const reach = Math.ceil(points.length / 50);
  const near = (index) => points.slice(Math.max(index - reach, 0), index + reach + 1);
  return points.map(([step], index) => [step, mean(near(index).map(([, value]) => value))]);
}

function marks(line, x, y) {
  const path = (points, kind) => {
    const d = "M" + points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join("L");
    return svg("path", { d, class: kind });
  };
  const isNoisy = !line.isHeldOut && line.points.length >= SMOOTH_FROM;
  const hasDots = line.points.length === 1 || (line.isHeldOut && line.points.length < SMOOTH_FROM);
  return svg(
    "g",
    { style: `color: ${line.color}` },
    isNoisy && path(line.points, "raw"),
    path(isNoisy ? smoothed(line.points) : line.points, line.isHeldOut ? "line held-out" : "line"),
    hasDots && line.points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3.5 })),
  );
}

function plot(holder, title, lines, format) {
  const width = holder.clientWidth;
  const levels = valueTicks(lines);
  const isTiny = levels.some((level) => level && Math.abs(level) < 1e-3) && format === number;
  const labels = levels.map((level) => (isTiny && level ? Number(level.toPrecision(5)).toExponential() : format(level, 5)));
  const last = Math.max(1, ...lines.map((line) => line.points.at(-1)[0]));
  const left = 10 + 7 * Math.max(...labels.map((label) => label.length));
  const [right, top, bottom] = [width - 12, 8, CHART_HEIGHT - 22];
  const x = (step) => left + ((right - left) * step) / last;
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const cursor = svg("line", { class: "cursor", y1: top, y2: bottom });
  const tip = el("div.tip");

  function point(event) {
    const wanted = ((event.clientX - holder.getBoundingClientRect().left - left) / (right - left)) * last;
    const steps = lines.flatMap((line) => line.points.map(([step]) => step));
    const step = steps.reduce((a, b) => (Math.abs(b - wanted) < Math.abs(a - wanted) ? b : a));
    const rows = lines.map((line) => {
      const found = line.points.find(([other]) => other === step);
      return found && el("div", swatch(line.color), el("span", line.label), el("b", format(found[1], 4)));
    });
    fill(cursor, { x1: x(step), x2: x(step) }, []);
    replace(tip, el("b", `Step ${step}`), rows).classList.toggle("left", x(step) > width / 2);
  }

  const picture = svg(
    "svg",
    { width, height: CHART_HEIGHT, role: "img", "aria-label": `${title} by step`, pointermove: point, pointerdown: point },
    levels.map((level, index) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, labels[index]),
    ]),
    ticks(0, last, 5, 1)
      .filter((step) => step <= last)
      .map((step) => svg("text", { x: x(step), y: CHART_HEIGHT - 4, "text-anchor": "middle" }, number(step))),
    cursor,
    lines.map((line) => marks(line, x, y)),
  );
  replace(holder, picture, tip);
}

/** Drawn by `drawCharts`, once the layout has given it a width. */
function chart(title, note, lines, format = number) {
  const holder = el("div.plot");
  holder.draw = () => plot(holder, title, lines, format);
  const key = (line) => el("span", el(line.isHeldOut ? "i.held-out" : "i", { style: `color: ${line.color}` }), line.label);
  const caption = el("figcaption", el("h3", title), note && el("p", note));
  return el("figure.card", caption, holder, el("div.legend", lines.filter((line) => line.label).map(key)));
}

function drawCharts() {
  for (const holder of document.querySelectorAll(".plot")) if (holder.clientWidth) holder.draw();
}
