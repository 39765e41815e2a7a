// Small sums, and how numbers are written.

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const median = (values) => Float64Array.from(values).sort()[Math.floor(values.length / 2)];
const distinct = (values) => [...new Set(values)];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** The first of the items with the lowest cost, or undefined if there are none. */
function least(items, cost) {
  let best;
  let lowest = Infinity;
  for (const item of items) {
    const itemCost = cost(item);
    if (itemCost < lowest) {
      best = item;
      lowest = itemCost;
    }
  }
  return best;
}

/** A step or a count, which is never rounded. */
const whole = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-3)) return Number(value.toPrecision(digits)).toExponential();
  if (size >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits });
  return String(Number(value.toPrecision(size >= 1e3 ? Math.max(digits, 4) : digits)));
}

const percent = (value, digits = 3) => `${number(100 * value, digits)}%`;
const signed = (value) => (value > 0 ? "+" : value < 0 ? "−" : "") + number(Math.abs(value));

function duration(seconds) {
  if (seconds >= 5400) return `${number(seconds / 3600, 2)} h`;
  if (seconds >= 100) return `${number(seconds / 60, 2)} min`;
  if (seconds >= 1 || !seconds) return `${number(seconds)} s`;
  return seconds >= 1e-3 ? `${Math.round(1e3 * seconds)} ms` : "< 1 ms";
}
