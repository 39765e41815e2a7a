// The browser of logged groups: a list of one step's prompts, and the chosen one with its rollouts.

const isFlat = (group) => distinct(group.rollouts.map((rollout) => rollout.reward)).length === 1;
const FILTERS = {
  "All groups": () => true,
  "Rewards differ": (group) => !isFlat(group),
  "None correct": (group) => group.rollouts.every((rollout) => rollout.correct === false),
  "No answer": (group) => group.rollouts.some((rollout) => rollout.extracted === ""),
  "Cut off": (group) => group.rollouts.some((rollout) => rollout.truncated),
  "Grader failed": (group) => group.rollouts.some((rollout) => rollout.grader_error),
};

function outcome(rollout) {
  if (rollout.grader_error) return ["warn", "Grader failed"];
  if (rollout.extracted === "" && !rollout.correct) return ["warn", "No answer found"];
  return rollout.correct == null ? ["plain", "No verdict"] : rollout.correct ? ["good", "✓ Correct"] : ["bad", "✗ Wrong"];
}

function mediaView(run, media) {
  const source = run.previews[media.preview];
  const view = !source
    ? el("div.absent", `No preview of this ${media.kind}`)
    : media.kind === "audio"
      ? el("audio", { controls: true, src: source })
      : el("img", { src: source, alt: `${media.kind}: ${media.name}` });
  return el("figure", view, el("figcaption", media.name));
}

function advantageBar(value, largest) {
  const share = largest ? (50 * Math.abs(value)) / largest : 0;
  const bar = el(value < 0 ? "i.bad" : "i.good", { style: `width: ${share}%; left: ${value < 0 ? 50 - share : 50}%` });
  return el("span.advantage", "advantage ", el("b", signed(value)), el("span.bar", bar));
}

function rolloutView([rollout, ...copies], largest, isTraining) {
  const [tone, verdict] = outcome(rollout);
  const isShaped = rollout.shaped_reward != null && rollout.shaped_reward !== rollout.reward;
  const parts = Object.entries(rollout.reward_parts ?? {}).map(([name, value]) => `${name} ${number(value)}`);
  return el(
    "article.rollout",
    el(
      "header",
      el(`span.badge.${tone}`, verdict),
      copies.length > 0 && el("span.badge.plain", { title: "Identical rollouts" }, `× ${copies.length + 1}`),
      el("span", "reward ", el("b", number(rollout.reward))),
      isShaped && el("span", "shaped ", el("b", number(rollout.shaped_reward))),
      rollout.advantage != null ? advantageBar(rollout.advantage, largest) : isTraining && el("span", "not trained on"),
    ),
    el("pre", { dir: "auto", class: rollout.text ? null : "empty" }, rollout.text),
    Boolean(rollout.extracted) && el("p.extracted", "Extracted answer: ", el("b", { dir: "auto" }, rollout.extracted)),
    rollout.grader_error && el("p.error", rollout.grader_error),
    el("footer", [...parts, plural(rollout.tokens, "token") + (rollout.truncated ? ", cut off" : "")].join(" · ")),
  );
}

function groupView(run, group, isTraining) {
  const alike = new Map();
  for (const rollout of [...group.rollouts].sort((a, b) => b.reward - a.reward)) {
    const key = JSON.stringify(rollout);
    alike.set(key, [...(alike.get(key) ?? []), rollout]);
  }
  const largest = Math.max(...group.rollouts.map((rollout) => Math.abs(rollout.advantage ?? 0)));
  const media = group.media ?? (group.images ?? []).map((name) => ({ kind: "image", name }));
  return el(
    "div.group",
    el(
      "div.question",
      el("div.media", media.map((item) => mediaView(run, item))),
      el("h4", `Prompt · ${plural(group.prompt_tokens, "token")}`),
      el("pre", { dir: "auto" }, group.prompt),
      group.answer !== "" && [el("h4", "Answer"), el("pre", { dir: "auto" }, group.answer)],
    ),
    el(
      "div.rollouts",
      el("h4", `${plural(group.rollouts.length, "rollout")} · ${group.id}`),
      [...alike.values()].map((copies) => rolloutView(copies, largest, isTraining)),
    ),
  );
}

function groupButton(run, { batch, group }, choose) {
  const picture = (group.media ?? []).find((media) => media.kind !== "audio" && run.previews[media.preview]);
  const reward = number(mean(group.rollouts.map((rollout) => rollout.reward)), 2);
  return el(
    "button.pick",
    { title: group.id, click: choose },
    picture && el("img", { src: run.previews[picture.preview], alt: "" }),
    el(
      "span",
      el("b", `Reward ${reward}`),
      el("small", `${group.source} · step ${batch.step}`),
      el("span.dots", group.rollouts.slice(0, 32).map((rollout) => el(`i.${outcome(rollout)[0]}`))),
    ),
  );
}

/** With a search or a filter, the list spans all steps. */
function matches(batches, state) {
  const keep = Object.values(FILTERS)[state.filter];
  const holds = (text) => String(text).toLowerCase().includes(state.query);
  const texts = (group) => [group.id, group.prompt, group.answer, ...group.rollouts.map((rollout) => rollout.text)];
  return (state.query || state.filter ? [...batches].reverse() : [batches[state.place]])
    .flatMap((batch) => batch.groups.map((group) => ({ batch, group })))
    .filter(({ group }) => keep(group) && texts(group).some(holds));
}

function groupList(run, found) {
  const [list, detail] = [el("div.picks"), el("div")];
  const shown = found.slice(0, 100);
  function choose(index) {
    [...list.children].forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    replace(detail, groupView(run, shown[index].group, shown[index].batch.kind === "train"));
  }
  if (!found.length) return el("p.absent", "No group matches.");
  replace(list, shown.map((item, index) => groupButton(run, item, () => choose(index))));
  choose(Math.max(shown.findIndex(({ group }) => !isFlat(group)), 0));
  return [found.length > shown.length && el("p.note", `The newest ${shown.length} of ${found.length} matches.`), list, detail];
}

function groupBrowser(runs) {
  const state = { run: 0, kind: 0, filter: 0, query: "", place: 0 };
  const [controls, body] = [el("div.controls"), el("div")];

  function rebuild(changes) {
    const run = runs[Object.assign(state, changes).run];
    const kinds = ["train", "val"].filter((kind) => run.batches.some((batch) => batch.kind === kind));
    state.kind = Math.min(state.kind, kinds.length - 1);
    const batches = run.batches.filter((batch) => batch.kind === kinds[state.kind]);
    const [label, last] = [el("output"), batches.length - 1];
    const move = (event) => show({ place: Number(event.target.value) });
    const slider = el("input", { type: "range", max: last, value: last, "aria-label": "Step", input: move });
    function show(changes) {
      Object.assign(state, changes);
      slider.disabled = Boolean(state.query || state.filter);
      replace(label, slider.disabled ? "All steps" : `Step ${batches[state.place].step}`);
      const note = `The groups of ${run.left_out} more steps and validations are left out: see --step and --groups-mib.`;
      replace(body, groupList(run, matches(batches, state)), run.left_out > 0 && el("p.note", note));
    }
    const search = (event) => show({ query: event.target.value.toLowerCase() });
    replace(
      controls,
      runs.length > 1 && menu("Run", runs.map((run) => run.name), state.run, (run) => rebuild({ run })),
      menu("Kind", kinds.map((kind) => (kind === "val" ? "Validation" : "Training")), state.kind, (kind) => rebuild({ kind })),
      el("label.slider", slider, label),
      menu("Filter", Object.keys(FILTERS), state.filter, (filter) => show({ filter })),
      el("input", { type: "search", placeholder: "Search text", "aria-label": "Search", value: state.query, input: search }),
    );
    show({ place: last });
  }

  rebuild({});
  return el("div.card", controls, body);
}
