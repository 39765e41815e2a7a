// Shows one logged group: its prompt and media, and its rollouts.
// A `search` is {prompts, responses, rest}: the pattern to mark in each kind of text, or null.

/** A rollout's tone and verdict. */
function outcome(rollout) {
  if (rollout.grader_error) return ["warn", "Grader failed"];
  if (rollout.extracted === "" && !rollout.correct) return ["warn", "No answer found"];
  if (rollout.correct == null) return ["plain", "No verdict"];
  return rollout.correct ? ["good", "✓ Correct"] : ["bad", "✗ Wrong"];
}

const textBlock = (text, pattern) => el("pre", { dir: "auto", class: text ? null : "empty" }, marked(text, pattern));

function mediaView(run, media) {
  const source = run.previews[media.preview];
  const label = `${media.kind}: ${media.name}`;
  let view = el("div.absent", `No preview of this ${media.kind}`);
  if (source && media.kind === "audio") view = el("audio", { controls: true, src: source, "aria-label": label });
  else if (source) view = el("img", { src: source, alt: label });
  return el("figure", view, el("figcaption", media.name));
}

function advantageBar(value, largest) {
  const share = largest ? (50 * Math.abs(value)) / largest : 0;
  const bar = el(value < 0 ? "i.bad" : "i.good", { style: `width: ${share}%; left: ${value < 0 ? 50 - share : 50}%` });
  return el("span.advantage", "advantage ", el("b", signed(value)), el("span.bar", bar));
}

/** One rollout, which stands for its identical copies too. `largest` is the size of the group's largest advantage. */
function rolloutView([rollout, ...copies], largest, isTraining, search) {
  const [tone, verdict] = outcome(rollout);
  const isShaped = rollout.shaped_reward != null && rollout.shaped_reward !== rollout.reward;
  const parts = Object.entries(rollout.reward_parts ?? {}).map(([name, value]) => `${name} ${number(value)}`);
  const length = plural(rollout.tokens, "token") + (rollout.truncated ? ", cut off" : "");
  const extracted = el("b", { dir: "auto" }, marked(rollout.extracted, search.rest));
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
    textBlock(rollout.text, search.responses),
    Boolean(rollout.extracted) && el("p.extracted", "Extracted answer: ", extracted),
    Boolean(rollout.grader_error) && el("p.error", marked(rollout.grader_error, search.rest)),
    el("footer", [...parts, length].join(" · ")),
  );
}

/** The rollouts in lists of identical ones: those that match the search first, and then by falling reward. */
function sortedCopies(rollouts, search) {
  const rank = (rollout) => Number(holds(rollout.text, search.responses));
  const copies = new Map();
  for (const rollout of [...rollouts].sort((a, b) => rank(b) - rank(a) || b.reward - a.reward)) {
    const key = JSON.stringify(rollout);
    copies.set(key, [...(copies.get(key) ?? []), rollout]);
  }
  return [...copies.values()];
}

function groupView(run, group, isTraining, search) {
  const largest = Math.max(...group.rollouts.map((rollout) => Math.abs(rollout.advantage ?? 0)));
  const media = group.media ?? (group.images ?? []).map((name) => ({ kind: "image", name }));
  const origin = [
    marked(group.id, search.rest),
    !String(group.id).includes(group.source) && [" · ", marked(group.source, search.rest)],
  ];
  return el(
    "div.group",
    el(
      "div.question",
      el(
        "div.media",
        media.map((item) => mediaView(run, item)),
      ),
      el("h3", `Prompt · ${plural(group.prompt_tokens, "token")}`),
      textBlock(group.prompt, search.prompts),
      group.answer !== "" && [el("h3", "Answer"), textBlock(group.answer, search.rest)],
    ),
    el(
      "div.rollouts",
      el("h3", `${plural(group.rollouts.length, "rollout")} · `, origin),
      sortedCopies(group.rollouts, search).map((copies) => rolloutView(copies, largest, isTraining, search)),
    ),
  );
}

/** Scrolls each long text to its first match. */
function revealMarks(view) {
  for (const block of view.querySelectorAll("pre")) {
    const mark = block.querySelector("mark");
    if (mark) block.scrollTop = mark.offsetTop - block.clientHeight / 3;
  }
}

/** A group's entry in the list: its picture, its mean reward, and a dot for each rollout. */
function groupButton(run, { step, group }, click) {
  const picture = (group.media ?? []).find((media) => media.kind !== "audio" && run.previews[media.preview]);
  const rewards = group.rollouts.map((rollout) => rollout.reward).filter((reward) => reward != null);
  return el(
    "button.pick",
    { type: "button", title: group.id, click },
    picture && el("img", { src: run.previews[picture.preview], alt: "" }),
    el(
      "span",
      el("b", `Reward ${number(rewards.length ? mean(rewards) : null, 2)}`),
      el("small", `${group.source} · step ${whole(step)}`),
      el(
        "span.dots",
        group.rollouts.slice(0, 32).map((rollout) => el(`i.${outcome(rollout)[0]}`)),
      ),
    ),
  );
}
