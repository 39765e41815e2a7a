// Builds elements. Strings only ever become text nodes, never markup.
"use strict";

/** Gives a node attributes and children. An attribute that is a function listens to the event of its name. */
function fill(node, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return node;
}

/** A new element, as in `el("td.number", {title: "..."}, children...)`. The attributes are optional. */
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

const color = (index) => `var(--series-${index % 8})`;
const swatch = (paint) => el("span.swatch", { style: `background: ${paint}` });
const button = (text, click, attributes = {}) => el("button.action", { type: "button", click, ...attributes }, text);

/** A line of text that screen readers announce when it changes. */
const statusLine = () => el("p.count", { role: "status" });

/** A table whose first column names the rows. On a phone its cells stack, each under its entry in `labels`. */
function table(head, rows, labels) {
  const cell = (content, index) => el("td", { "data-label": labels[index] }, content);
  const header = el(
    "tr",
    head.map((content) => el("th", { scope: "col" }, content)),
  );
  const body = rows.map((row) => el("tr", row.map(cell)));
  return el("div.scroll", el("table", el("thead", header), el("tbody", body)));
}
