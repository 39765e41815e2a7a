// Building elements, and writing numbers. Strings only ever become text nodes, never markup.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return node;
}

/** el("td.number", {title: "..."}, children...); the attributes are optional. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function replace(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

function table(head, rows) {
  const cells = (tag, row) => el("tr", row.map((cell) => el(tag, cell)));
  return el("div.scroll", el("table", el("thead", cells("th", head)), el("tbody", rows.map((row) => cells("td", row)))));
}

function menu(label, options, chosen, choose) {
  const items = options.map((text, index) => el("option", { selected: index === chosen }, text));
  return el("select", { "aria-label": label, change: (event) => choose(event.target.selectedIndex) }, items);
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const distinct = (values) => [...new Set(values)];
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const color = (index) => `var(--series-${index % 8})`;
const swatch = (paint) => el("span.swatch", { style: `background: ${paint}` });

function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits });
  if (size && size < 1e-3) return Number(value.toPrecision(digits)).toExponential();
  return String(Number(value.toPrecision(size >= 1e3 ? Math.max(digits, 4) : digits)));
}

const percent = (value) => `${Number((100 * value).toFixed(1))}%`;
const signed = (value, format = number) => (value > 0 ? "+" : value < 0 ? "−" : "") + format(Math.abs(value));

function duration(seconds) {
  if (seconds >= 5400) return `${number(seconds / 3600, 2)} h`;
  if (seconds >= 100) return `${number(seconds / 60, 2)} min`;
  return seconds >= 1 || !seconds ? `${number(seconds)} s` : seconds >= 1e-3 ? `${Math.round(1e3 * seconds)} ms` : "< 1 ms";
}
