// What the reader has chosen, and the controls that choose it.
// It is kept in the address after `#`, so that it survives a reload, also of a file, and can be sent on as a link.

const state = new URLSearchParams(location.hash.slice(1));

// Browsers refuse more than about 100 changes of the address in 10 seconds, which a held key exceeds.
const PROMPT_WRITES = 50;
let recentWrites = 0;
let lateWrite;

/** Stores choices by their names. An empty value or null goes back to the default. */
function remember(choices) {
  for (const [name, value] of Object.entries(choices)) {
    if (value === "" || value == null) state.delete(name);
    else state.set(name, value);
  }
  clearTimeout(lateWrite);
  if (recentWrites >= PROMPT_WRITES) {
    lateWrite = setTimeout(writeAddress, 250);
    return;
  }
  recentWrites += 1;
  setTimeout(() => (recentWrites -= 1), 10_000);
  writeAddress();
}

function writeAddress() {
  try {
    history.replaceState(null, "", `#${state}`);
  } catch (error) {
    if (error.name !== "SecurityError") throw error; // a page in a notebook's frame has no address to change
  }
}

const chosenText = (name) => state.get(name) ?? "";

/** A step or an index that was chosen, or null. */
const chosenCount = (name) => (/^\d{1,12}$/.test(chosenText(name)) ? Number(state.get(name)) : null);

// Each control below shows the choice of its `name`, stores a new one, and then calls `changed`.
// Build a control once and redraw only what it governs: one that is replaced loses the keyboard's focus.

/** A menu of `options`, which are pairs of a value and its text. The first is the default. */
function menu(name, label, options, changed) {
  const items = options.map(([value, text]) => el("option", { value, selected: value === state.get(name) }, text));
  function change(event) {
    remember({ [name]: event.target.value });
    changed();
  }
  return el("select", { "aria-label": label, autocomplete: "off", change }, items);
}

function searchField(name, label, changed) {
  function input(event) {
    remember({ [name]: event.target.value });
    changed();
  }
  const attributes = { type: "search", placeholder: label, "aria-label": label, autocomplete: "off" };
  return el("input", { ...attributes, value: chosenText(name), input });
}

function stepField(name, label, changed) {
  function change(event) {
    const typed = event.target.valueAsNumber;
    remember({ [name]: Number.isNaN(typed) ? null : Math.max(Math.round(typed), 0) });
    changed();
  }
  const attributes = { type: "number", min: 0, inputmode: "numeric", "aria-label": label, autocomplete: "off" };
  return el("input.step", { ...attributes, value: chosenCount(name), change });
}

/** A part of the page that opens and closes. `changed` also runs at once, and is told whether the part is open. */
function fold(name, title, content, { isOpenAtFirst = false, changed = () => {} } = {}) {
  let isOpen = state.has(name) ? state.get(name) === "open" : isOpenAtFirst;
  function toggle(event) {
    if (event.target.open === isOpen) return; // one that starts open also gets this event
    isOpen = event.target.open;
    remember({ [name]: isOpen ? "open" : "closed" });
    changed(isOpen);
  }
  changed(isOpen);
  return el("details", { open: isOpen, toggle }, el("summary", title), content);
}

addEventListener("hashchange", () => location.reload()); // the reader has entered a link to other choices
