// Finds and marks what the reader has typed: a phrase in prose, or words in the names of metrics and settings.

const MOST_MARKS = 2000; // in one text

/** A pattern for a phrase, in any case and with any white space between its words. Null if nothing was typed. */
function phrasePattern(typed) {
  const words = typed.split(/\s+/).filter(Boolean);
  const literals = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return words.length ? new RegExp(literals.join("\\s+"), "giu") : null;
}

const holds = (text, pattern) => pattern != null && String(text ?? "").search(pattern) >= 0;

/** A text as children for an element, with a `mark` around each match. */
function marked(value, pattern) {
  const text = String(value ?? "");
  const pieces = [];
  let end = 0;
  for (const match of pattern ? text.matchAll(pattern) : []) {
    pieces.push(text.slice(end, match.index), el("mark", match[0]));
    end = match.index + match[0].length;
    if (pieces.length >= 2 * MOST_MARKS) break;
  }
  return [...pieces, text.slice(end)];
}

/** The words of a name or a search: `train/grad_norm` has three. */
const wordsOf = (text) =>
  text
    .toLowerCase()
    .split(/[\s/_,:-]+|\.(?!\d)/)
    .filter(Boolean);

/** Whether a typed word means a word of a name: "len" means `length`, "gradient" `grad`, and "rewards" `reward`. */
function means(wanted, word) {
  const isInside = wanted.length >= 3 && word.includes(wanted);
  const isLongForm = word.length >= 4 && wanted.startsWith(word);
  return word.startsWith(wanted) || isInside || isLongForm;
}

/** Whether each typed word is in the text, in any order. */
function hasWords(text, typed) {
  const words = wordsOf(text);
  return wordsOf(typed).every((wanted) => words.some((word) => means(wanted, word)));
}

/** How many of a list's items a search has found, in words. */
function matchCount(found, total, noun) {
  if (!found) return `No ${noun} matches.`;
  return `${whole(found)} of ${plural(total, noun)} ${found === 1 ? "matches" : "match"}.`;
}
