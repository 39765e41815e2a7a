// The section "Groups": finds the logged groups that the reader asks for, at all steps, and moves among them.
// An entry is {step, index, group}, where `index` is the group's place among those of its step.

const isFlat = (group) => distinct(group.rollouts.map((rollout) => rollout.reward)).length === 1;
const FILTERS = {
  "All groups": () => true,
  "Rewards differ": (group) => !isFlat(group),
  "None correct": (group) => group.rollouts.every((rollout) => rollout.correct === false),
  "No answer": (group) => group.rollouts.some((rollout) => rollout.extracted === ""),
  "Cut off": (group) => group.rollouts.some((rollout) => rollout.truncated),
  "Grader failed": (group) => group.rollouts.some((rollout) => rollout.grader_error && !rollout.episode?.fault),
};
const LIMITS = ["max_turns", "max_tokens", "context"];
const EPISODE_FILTERS = {
  "Calls a tool": (group) => group.rollouts.flatMap(turnsOf).some((turn) => turn.calls.length),
  "Mistaken call": (group) => group.rollouts.flatMap(turnsOf).some((turn) => turn.mistakes),
  "Ended at a limit": (group) => group.rollouts.some((rollout) => LIMITS.includes(rollout.episode?.ending)),
  "Masked episode": (group) => group.rollouts.some((rollout) => rollout.episode?.fault),
};
const KINDS = { train: "Training", val: "Held-out" };
const SCOPES = { all: "In all text", responses: "In responses only", prompts: "In prompts only" };
const EPISODE_SCOPES = { results: "In results only" };
const LISTED_AT_ONCE = 300;

/** The pattern to look for in each kind of text, as rollouts.js takes it. */
function searchOf(typed, scope) {
  const pattern = phrasePattern(typed);
  const of = (kind) => (scope === "all" || scope === kind ? pattern : null);
  return { prompts: of("prompts"), responses: of("responses"), results: of("results"), rest: of("rest") };
}

function isFound(group, search) {
  const grades = group.rollouts.flatMap((rollout) => [rollout.extracted, rollout.grader_error]);
  const rest = [group.id, group.source, group.answer, ...grades];
  return (
    holds(group.prompt, search.prompts) ||
    group.rollouts.some((rollout) => hasWritten(rollout, search.responses) || hasRead(rollout, search.results)) ||
    rest.some((text) => holds(text, search.rest))
  );
}

function entriesOf(run, kind) {
  const batches = run.batches.filter((batch) => batch.kind === kind);
  return batches.flatMap(({ step, groups }) => groups.map((group, index) => ({ step, index, group })));
}

/** Says that the groups are a sample, and how it was taken. */
function sampleNote(run, kind) {
  const option = `log.${kind}_groups`;
  const limit = run.settings[option];
  const whence = kind === "train" ? "each step" : "each held-out data set";
  const howMany = limit ? `up to ${limit}` : "a few";
  const logged = `These groups are a sample: the run logs ${howMany} of ${whence} (${option}).`;
  const leftOut =
    ` This page and its search leave out ${plural(run.left_out, "more step")} of training or held-out groups:` +
    " see --step and --groups-mib.";
  return [logged, " The curves cover all rollouts.", run.left_out > 0 && leftOut];
}

class GroupBrowser {
  constructor(runs) {
    this.runs = runs;
    this.found = []; // the entries that pass the search and the filter, by ascending step
    this.steps = []; // of those
    this.listed = []; // those that have a button
    this.chosen = null;

    const find = () => this.find();
    const kinds = Object.entries(KINDS).filter(([kind]) =>
      runs.some((run) => run.batches.some((batch) => batch.kind === kind)),
    );
    const groups = runs.flatMap((run) => run.batches.flatMap((batch) => batch.groups));
    const hasEpisodes = groups.some((group) => group.rollouts.some((rollout) => rollout.episode));
    this.filters = { ...FILTERS, ...(hasEpisodes && EPISODE_FILTERS) };
    this.runMenu = menu(
      "run",
      "Run",
      runs.map(({ name }) => [name, name]),
      find,
    );
    this.kindMenu = menu("kind", "Kind", kinds, find);
    this.filterMenu = menu(
      "filter",
      "Filter",
      Object.keys(this.filters).map((name) => [name, name]),
      find,
    );
    this.scopeMenu = menu("in", "Search in", Object.entries({ ...SCOPES, ...(hasEpisodes && EPISODE_SCOPES) }), find);
    this.slider = el("input", {
      type: "range",
      "aria-label": "Step",
      autocomplete: "off",
      input: () => this.onSlide(),
    });
    this.stepLabel = el("output", { "aria-hidden": "true" }); // the slider speaks its step itself
    this.stepField = fill(
      stepField("step", "Go to step", () => this.show()),
      { placeholder: "Go to" },
    );
    this.count = statusLine();
    this.place = el("p.note.place");
    this.list = el("div.picks", { role: "toolbar", "aria-label": "Groups", keydown: (event) => this.onKey(event) });
    this.detail = el("div");
    this.sample = el("p.note.sample");
    const previous = button("‹", () => this.move(-1), { "aria-label": "Previous group", title: "Previous group" });
    const next = button("›", () => this.move(1), { "aria-label": "Next group", title: "Next group" });
    const search = searchField("search", "Search text", find);
    this.card = el(
      "div.card",
      this.sample,
      el("div.controls", runs.length > 1 && this.runMenu, this.kindMenu, this.filterMenu, this.scopeMenu, search),
      el("div.stepper", el("label.slider", this.slider, this.stepLabel), this.stepField, previous, next),
      this.count,
      this.list,
      this.place,
      this.detail,
    );
    this.find();
  }

  /** Goes through the groups of all steps, after a change of a menu or of the search. */
  find() {
    this.run = this.runs[this.runMenu.selectedIndex];
    this.kind = this.kindMenu.value;
    this.search = searchOf(chosenText("search"), this.scopeMenu.value);
    const isSearching = chosenText("search").trim() !== "";
    const keep = this.filters[this.filterMenu.value];
    const passes = ({ group }) => keep(group) && (!isSearching || isFound(group, this.search));
    const all = entriesOf(this.run, this.kind);
    this.isNarrowed = isSearching || this.filterMenu.selectedIndex > 0;
    this.found = all.filter(passes);
    this.steps = distinct(this.found.map(({ step }) => step));
    this.listed = [];
    replace(this.sample, sampleNote(this.run, this.kind));
    replace(this.count, this.countText(all), this.isNarrowed && this.otherKindText(passes));
    this.show();
  }

  countText(all) {
    if (!all.length) return `This run has no ${KINDS[this.kind].toLowerCase()} groups on this page.`;
    const allSteps = plural(distinct(all.map(({ step }) => step)).length, "step");
    if (!this.isNarrowed) return `${plural(all.length, "group")} from ${allSteps}.`;
    const groups = matchCount(this.found.length, all.length, "group");
    if (!this.found.length) return groups;
    const responses = this.found
      .flatMap(({ group }) => group.rollouts)
      .filter((rollout) => hasWritten(rollout, this.search.responses));
    const inResponses = this.search.responses ? ` The text is in ${plural(responses.length, "response")}.` : "";
    return `${groups.slice(0, -1)}, at ${whole(this.steps.length)} of ${allSteps}.${inResponses}`;
  }

  /** Points to matches among the groups of the other kind. */
  otherKindText(passes) {
    const other = this.kind === "train" ? "val" : "train";
    const count = entriesOf(this.run, other).filter(passes).length;
    return (
      count > 0 &&
      ` The ${KINDS[other].toLowerCase()} groups have ${whole(count)} ${count === 1 ? "match" : "matches"}.`
    );
  }

  /** Shows the step that was asked for, or the nearest with a match. The wish stays, for another run or search. */
  show() {
    this.slider.disabled = !this.found.length;
    this.stepField.value = "";
    if (!this.found.length) return this.showNothing();
    const wanted = chosenCount("step") ?? this.steps.at(-1);
    const step = least(this.steps, (other) => Math.abs(other - wanted));
    const ofStep = this.found.filter((entry) => entry.step === step);
    const picked = ofStep.find(({ index }) => index === chosenCount("group"));
    this.chosen = picked ?? ofStep.find(({ group }) => !isFlat(group)) ?? ofStep[0];

    fill(this.slider, { max: this.steps.length - 1, "aria-valuetext": `Step ${whole(step)}` });
    this.slider.value = this.steps.indexOf(step);
    replace(this.stepLabel, `Step ${whole(step)}`);
    const position = this.found.indexOf(this.chosen);
    const start = position - (position % LISTED_AT_ONCE);
    this.showList(this.isNarrowed ? this.found.slice(start, start + LISTED_AT_ONCE) : ofStep);
    replace(this.place, this.placeText(position, start, wanted));
    replace(this.detail, groupView(this.run, this.chosen.group, this.kind === "train", this.search));
    this.reveal();
  }

  showNothing() {
    this.chosen = null;
    for (const part of [this.list, this.place, this.stepLabel]) replace(part);
    replace(this.detail, el("p.absent", "No group matches."));
  }

  placeText(position, start, wanted) {
    const lacks = this.isNarrowed ? "has no match" : "has no groups on this page";
    const end = start + this.listed.length;
    const listed = `The list holds ${whole(start + 1)} to ${whole(end)}; the slider and ‹ › reach all.`;
    const sentences = [
      wanted !== this.chosen.step && `Step ${whole(wanted)} ${lacks}, so this is the nearest.`,
      this.isNarrowed && `Match ${whole(position + 1)} of ${whole(this.found.length)}.`,
      this.isNarrowed && this.listed.length < this.found.length && listed,
    ];
    return sentences.filter(Boolean).join(" ");
  }

  /** The list is one stop of the Tab key, at the chosen group. The arrow keys move within it. */
  showList(entries) {
    const hadFocus = this.list.contains(document.activeElement);
    if (entries[0] !== this.listed[0]) {
      this.listed = entries;
      replace(
        this.list,
        entries.map((entry) => groupButton(this.run, entry, () => this.choose(entry))),
      );
    }
    this.listed.forEach((entry, index) => {
      const isChosen = entry === this.chosen;
      fill(this.list.children[index], { "aria-pressed": String(isChosen), tabindex: isChosen ? 0 : -1 });
    });
    if (hadFocus) this.chosenButton().focus({ preventScroll: true });
  }

  chosenButton() {
    return this.list.children[this.listed.indexOf(this.chosen)];
  }

  /** Scrolls the list to the chosen group and the texts to their matches, without moving the page. */
  reveal() {
    if (!this.chosen) return;
    const { offsetLeft, offsetWidth } = this.chosenButton();
    this.list.scrollLeft = clamp(
      this.list.scrollLeft,
      offsetLeft + offsetWidth + 2 - this.list.clientWidth,
      offsetLeft - 2,
    );
    revealMarks(this.detail);
  }

  choose({ step, index }) {
    remember({ step, group: index });
    this.show();
  }

  /** Chooses the group that lies a number of places later among those found, also at another step. */
  move(places) {
    if (this.chosen) this.choose(this.found[clamp(this.found.indexOf(this.chosen) + places, 0, this.found.length - 1)]);
  }

  onSlide() {
    // A held-out row has the same place at every step, so the slider follows it. Training draws new prompts.
    const group = this.kind === "val" ? this.chosen.index : null;
    remember({ step: this.steps[this.slider.valueAsNumber], group });
    this.show();
  }

  onKey(event) {
    const places = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!places || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.move(places);
  }
}

function groupsSection() {
  const browsable = runs.filter((run) => run.batches.length);
  if (!browsable.length) return null;
  const browser = new GroupBrowser(browsable);
  addEventListener("load", () => browser.reveal()); // which needs the sizes that the page gives
  return browser.card;
}
