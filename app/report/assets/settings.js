// The section "Settings": what differs between the runs, and all of their options with a search.

/** A dotted name that may break after each dot, rather than anywhere. */
const breakable = (key) => key.split(/(?<=\.)/).map((part) => [part, el("wbr")]);

function settingsTable(keys) {
  const rows = keys.map((key) => [breakable(key), ...runs.map((run) => run.settings[key] ?? "–")]);
  const labels = isSingle ? [] : [null, ...runs.map(({ name }) => name)];
  return el("div.card.settings", table(["Setting", ...runs.map(runName)], rows, labels));
}

function allSettings(keys) {
  const holder = el("div");
  const count = statusLine();
  function show() {
    const typed = chosenText("setting");
    const found = keys.filter((key) => hasWords([key, ...runs.map((run) => run.settings[key])].join(" "), typed));
    replace(count, typed.trim() !== "" && matchCount(found.length, keys.length, "setting"));
    replace(holder, found.length > 0 && settingsTable(found));
  }
  show();
  const controls = el("div.controls", searchField("setting", "Search settings", show), count);
  return fold("all-settings", `All ${plural(keys.length, "setting")}`, [controls, holder]);
}

function settingsSection() {
  const keys = distinct(runs.flatMap((run) => Object.keys(run.settings)));
  const differs = (key) =>
    key !== "trainer.default_root_dir" && distinct(runs.map((run) => run.settings[key])).length > 1;
  const different = keys.filter(differs);
  const title = `What differs: ${plural(different.length, "setting")}`;
  const isOpenAtFirst = different.length < 16;
  return [
    different.length > 0 && fold("differences", title, settingsTable(different), { isOpenAtFirst }),
    allSettings(keys),
  ];
}
