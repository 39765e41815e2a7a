// Which step of a chart the reader means, with a pointer or with a key. A `layout` comes from `layOut` in plot.js.

const stepsOf = (lines) => distinct(lines.flatMap((line) => line.points.map(([step]) => step))).sort((a, b) => a - b);

/** The points of a line that stand far out of its noise, each with the `base` value from which it rises or falls. */
function spikes({ points }, { levels }) {
  const values = points.map(([, value]) => value);
  const noise = median(values.slice(1).map((value, index) => Math.abs(value - values[index]))) ?? 0;
  const smallest = Math.max(5 * noise, 0.05 * (levels.at(-1) - levels[0]));
  const baseOf = (index) => median(values.slice(Math.max(index - 5, 0), index + 6));
  const all = points.map(([step, value], index) => ({ step, value, base: baseOf(index) }));
  return all.filter(({ value, base }) => Math.abs(value - base) > smallest);
}

/** The points that a reader aims at: held-out ones and spikes. Found at the first use, and kept in the layout. */
function landmarks(layout) {
  const all = ({ points }) => points.map(([step, value]) => ({ step, value, base: value }));
  layout.landmarks ??= layout.lines.flatMap((line) => (line.isHeldOut ? all(line) : spikes(line, layout)));
  return layout.landmarks;
}

/**
 * The step under a pointer at a place in the picture. `reach` is how many pixels it may be off.
 * Where several steps lie within reach, a landmark above or below the pointer comes first, then a point under it.
 */
function pointedStep(layout, place, reach) {
  const { x, y } = layout;
  const sideways = (step) => Math.abs(x(step) - clamp(place.x, layout.left, layout.right));
  const distance = (step, value) => Math.hypot(sideways(step), y(value) - place.y);
  const points = layout.lines.flatMap((line) => line.points);
  const [nearestStep] = least(points, ([step]) => sideways(step));
  const stepWidth = x(1) - x(0);
  if (stepWidth >= reach) return nearestStep;

  function distanceToLandmark({ step, value, base }) {
    const onStem = clamp(place.y, Math.min(y(value), y(base)), Math.max(y(value), y(base)));
    return Math.min(distance(step, value), Math.hypot(sideways(step), onStem - place.y) + DOT_RADIUS);
  }
  // While each step has pixels of its own, a landmark leaves its neighbours theirs, unless the pointer is on it.
  const isMeant = (mark) => (stepWidth >= 2 ? distance(mark.step, mark.value) : sideways(mark.step)) <= reach;
  const landmark = least(landmarks(layout).filter(isMeant), distanceToLandmark);
  if (landmark) return landmark.step;
  const isUnder = ({ step, value }) => distance(step, value) <= reach;
  const end = [layout.highest, layout.lowest].find(isUnder);
  if (end && stepWidth < 2) return end.step;
  const [step, value] = least(points, (point) => distance(...point));
  return isUnder({ step, value }) ? step : nearestStep;
}

/** The step to which a key moves from the `current` one, or undefined if the key is none of a chart's. */
function keyedStep(layout, current, { key, shiftKey }) {
  const all = stepsOf(layout.lines);
  const stops = shiftKey ? distinct(landmarks(layout).map(({ step }) => step)).sort((a, b) => a - b) : all;
  const page = Math.ceil(all.length / 10);
  const after = (count) =>
    stops
      .filter((step) => step > current)
      .slice(0, count)
      .at(-1) ?? current;
  const before = (count) => stops.filter((step) => step < current).slice(-count)[0] ?? current;
  const moves = {
    arrowright: () => after(1),
    arrowup: () => after(1),
    arrowleft: () => before(1),
    arrowdown: () => before(1),
    pageup: () => after(page),
    pagedown: () => before(page),
    home: () => all[0],
    end: () => all.at(-1),
    h: () => layout.highest.step,
    l: () => layout.lowest.step,
  };
  return moves[key.toLowerCase()]?.();
}
