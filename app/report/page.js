// The page's sections.

const { runs, written } = JSON.parse(document.getElementById("data").textContent);
const isSingle = runs.length === 1;
const CURVES = [
  ["accuracy", "Accuracy", "Right answers, without format credit", percent],
  ["reward", "Reward", "As graded, before shaping"],
  ["no_answer_fraction", "No answer found", "Responses in which the reward found none", percent],
  ["reward_std", "Reward deviation", "Within a group, averaged over groups"],
  ["entropy", "Entropy", "How much the model still explores"],
  ["flat_group_fraction", "Flat groups", "Equal rewards, so nothing to learn", percent],
  ["loss", "Loss", "Mean over a step's updates"],
  ["response_length", "Response length", "Tokens"],
  ["grad_norm", "Gradient norm", "Before clipping"],
  ["token_mult_prob_error", "Engine against trainer", "Probability factor; 1 is perfect"],
  ["kl", "KL", "From the initial model"],
  ["learning_rate", "Learning rate", "Set once per step"],
];
const PHASES = ["refit", "encode", "generate", "grade", "score", "update"];

const values = (run, metric) => (run.metrics[metric] ?? []).map(([, value]) => value);
const metricNames = distinct(runs.flatMap((run) => Object.keys(run.metrics)));
const runName = (run) => el("span.run", swatch(color(runs.indexOf(run))), run.name);
const progress = (run) => `${run.step.toLocaleString("en")}${run.planned_steps ? ` of ${run.planned_steps.toLocaleString("en")}` : ""}`;

function change(run, label, metric, format, better) {
  const points = run.metrics[metric];
  if (!points) return null;
  const [[from, first], [to, last]] = [points[0], points.at(-1)];
  const tone = last === first ? "plain" : better * (last - first) > 0 ? "good" : "bad";
  const difference = format === percent ? `${signed(100 * (last - first))} points` : signed(last - first);
  const note = to === from ? `at step ${to}` : [el(`b.${tone}`, difference), ` since\u00a0step\u00a0${from}`];
  return { label, value: format(last), note };
}

function headlines(run) {
  const isSupervised = run.settings.method === "sft";
  const seconds = values(run, "time/step");
  const total = sum([...seconds, ...values(run, "time/validation")]);
  const found = [
    change(run, "Held-out accuracy", "val/accuracy", percent, 1) ?? change(run, "Held-out reward", "val/reward", number, 1),
    change(run, "Held-out loss", "val/loss", number, -1),
    change(run, "Training reward", "train/reward", number, 1),
    isSupervised && change(run, "Training loss", "train/loss", number, -1),
    { label: "Steps", value: progress(run), note: `${duration(total)} with validation` },
    seconds.length > 0 && { label: "Time per step", value: duration(mean(seconds)), note: `latest ${duration(seconds.at(-1))}` },
  ];
  return found.filter(Boolean);
}

function overview() {
  const all = runs.map(headlines);
  const tile = ({ label, value, note }) => el("div.card.tile", el("h3", label), el("strong", value), el("p", note));
  if (isSingle) return el("div.tiles", all[0].map(tile));
  const labels = distinct(all.flat().map(({ label }) => label));
  const cell = (found) => (found ? [el("b", found.value), el("small", found.note)] : "–");
  const row = (run, index) => [
    [runName(run), el("small", run.settings["model.name_or_path"])],
    ...labels.map((label) => cell(all[index].find((found) => found.label === label))),
  ];
  return el("div.card", table(["Run", ...labels], runs.map(row)));
}

function notices() {
  const notice = (run, tone, badge, title, ...text) =>
    el(`div.notice.${tone}`, el(`span.badge.${tone}`, badge), el("div", el("h3", title, !isSingle && runName(run)), el("p", text)));
  const tones = { met: ["good", "Met"], missed: ["bad", "Missed"], pending: ["plain", "Pending"] };
  const quiet = (run) =>
    run.step
      ? notice(run, "good", "Fine", "No warnings", "The metrics show none of the usual ways in which a run goes wrong.")
      : notice(run, "plain", "Waiting", "No step has finished yet", "Write the report again in a while.");
  const ofRun = (run) => [
    run.findings.map((found) => notice(run, "warn", "Warning", found.title, `${found.evidence} ${found.advice}`)),
    !run.findings.length && quiet(run),
    run.verdicts.map((verdict) => notice(run, ...tones[verdict.status], verdict.threshold, verdict.evidence)),
  ];
  return el("div.card.notices", runs.map(ofRun));
}

/** One run's lines differ by colour; several runs take a colour each. */
function linesOf(labels) {
  return runs.flatMap((run, index) =>
    Object.entries(labels).flatMap(([metric, label], place) => {
      const isHeldOut = metric.startsWith("val/");
      const name = isSingle ? label : Object.keys(labels).length > 1 && isHeldOut ? `${run.name}, ${label}` : run.name;
      const points = run.metrics[metric];
      const isOnly = isSingle && !isHeldOut && Object.keys(labels).filter((other) => run.metrics[other]).length === 1;
      return points?.length ? [{ label: isOnly ? "" : name, color: color(isSingle ? place : index), points, isHeldOut }] : [];
    }),
  );
}

function pairChart(name, title, note, format) {
  const lines = linesOf({ [`train/${name}`]: "training", [`val/${name}`]: "held out" });
  return lines.length > 0 && chart(title, note, lines, format);
}

function curves() {
  const hasLoss = runs.some((run) => run.settings.method === "sft"); // GRPO's loss hovers around 0, and says little
  const main = CURVES.filter(([name]) => name !== "loss" || hasLoss).map((curve) => pairChart(...curve));
  const partOf = (metric) => metric.match(/^(?:train|val)\/reward\/(.+)$/)?.[1] ?? [];
  const parts = distinct(metricNames.flatMap(partOf));
  const perPart = (part) => pairChart(`reward/${part}`, `Reward: ${part}`, "This part alone, before its weight");
  const isPart = (metric) => metric.includes("/reward/"); // a part may be called `accuracy`
  const setOf = (metric) => (isPart(metric) ? [] : (metric.match(/^(?:train|val)\/(.+)\/(?:accuracy|reward|loss)$/)?.[1] ?? []));
  const sets = runs.map((run) => distinct(Object.keys(run.metrics).flatMap(setOf))).filter((names) => names.length > 1);
  const perSet = (set) =>
    pairChart(`${set}/accuracy`, set, "Accuracy on this data set", percent) ||
    pairChart(`${set}/reward`, set, "Reward on this data set") ||
    pairChart(`${set}/loss`, set, "Loss on this data set");
  return el("div.charts", main, parts.length > 1 && parts.map(perPart), distinct(sets.flat()).map(perSet));
}

function allMetrics() {
  const grid = el("div.charts");
  function show(query) {
    const names = metricNames.filter((name) => name.toLowerCase().includes(query.toLowerCase()));
    const charts = names.slice(0, 60).map((name) => chart(name, null, linesOf({ [name]: "" })));
    replace(grid, charts, names.length > 60 && el("p.note", `${names.length - 60} more: narrow the search.`));
    drawCharts();
  }
  const search = el("input", { type: "search", placeholder: "Search metrics", "aria-label": "Search metrics", input: () => show(search.value) });
  return el("details", { toggle: () => show(search.value) }, el("summary", `All ${metricNames.length} metrics`), search, grid);
}

function timeOf(run) {
  const steps = values(run, "time/step");
  const logged = metricNames.filter((name) => name.startsWith("time/")).map((name) => name.slice(5));
  const names = distinct([...PHASES, ...logged]).filter((name) => !["step", "validation"].includes(name));
  const phases = names
    .map((name, index) => ({ name, paint: color(index), seconds: sum(values(run, `time/${name}`)) / steps.length }))
    .filter(({ name }) => run.metrics[`time/${name}`]);
  const rest = mean(steps) - sum(phases.map(({ seconds }) => seconds));
  if (rest > 0.005 * mean(steps)) phases.push({ name: "other", paint: "var(--faint)", seconds: rest });
  const total = sum(phases.map(({ seconds }) => seconds));
  const validations = values(run, "time/validation");
  const note = `${duration(mean(steps))} on average` + (validations.length ? `; a validation takes ${duration(mean(validations))}` : "");
  const segment = ({ name, paint, seconds }) => el("i", { title: name, style: `flex: ${(1e3 * seconds) / total}; background: ${paint}` });
  const row = ({ name, paint, seconds }) => el("div", swatch(paint), el("span", name), el("b", duration(seconds)), el("small", percent(seconds / total)));
  const caption = el("figcaption", el("h3", isSingle ? "Where a step's time goes" : runName(run)), el("p", note));
  return el("figure.card", caption, el("div.stack", phases.map(segment)), el("div.phases", phases.map(row)));
}

function times() {
  const lines = linesOf({ "time/step": "" });
  const timed = runs.filter((run) => run.metrics["time/step"]);
  return lines.length > 0 && el("div.charts.wide", timed.map(timeOf), chart("Time per step", "Seconds, without validation", lines));
}

function settings() {
  const keys = distinct(runs.flatMap((run) => Object.keys(run.settings)));
  const differs = (key) => key !== "trainer.default_root_dir" && distinct(runs.map((run) => run.settings[key])).length > 1;
  const listing = (shown) => {
    const rows = shown.map((key) => [key, ...runs.map((run) => run.settings[key] ?? "–")]);
    return el("div.card.settings", table(["Setting", ...runs.map(runName)], rows));
  };
  const different = keys.filter(differs);
  return [
    different.length > 0 && el("details", { open: different.length < 16 }, el("summary", `What differs: ${plural(different.length, "setting")}`), listing(different)),
    el("details", el("summary", `All ${keys.length} settings`), listing(keys)),
  ];
}

function page() {
  const browsable = runs.filter((run) => run.batches.length);
  const sections = [
    ["Curves", metricNames.length > 0 && [curves(), allMetrics()]],
    ["Time", times()],
    ["Groups", browsable.length > 0 && groupBrowser(browsable)],
    ["Settings", settings()],
  ].filter(([, content]) => content);
  const title = isSingle ? runs[0].name : `${runs.length} runs`;
  const facts = isSingle ? [runs[0].settings["model.name_or_path"], runs[0].settings.method?.toUpperCase()] : [];
  document.title = `${title} · Omni report`;
  const links = sections.map(([name]) => el("a", { href: `#${name.toLowerCase()}` }, name));
  return [
    el("nav", el("div", el("a.brand", { href: "#" }, "Omni"), links)),
    el(
      "main",
      el("header", el("h1", title), el("p", [...facts, `written ${written}`].filter(Boolean).join(" · "))),
      overview(),
      notices(),
      sections.map(([name, content]) => el("section", { id: name.toLowerCase() }, el("h2", name), content)),
    ),
  ];
}

document.body.append(...page());
drawCharts();
addEventListener("resize", drawCharts);
