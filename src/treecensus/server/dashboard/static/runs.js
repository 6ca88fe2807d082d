// Runs page: a table of all runs in the store.
import {
  buildHashUrl,
  countTasks,
  fetchJson,
  formatDuration,
  formatNumber,
  formatThroughput,
  formatTimestamp,
  formatUsd,
  h,
  renderBadge,
  renderIfChanged,
  renderProgressBar,
  setChildren,
} from "./dom.js";

const COLUMNS = [
  "Run",
  "State",
  "Progress",
  "Tiles done",
  "Failed",
  "Stalled",
  "Throughput",
  "Time left",
  "Cost",
  "Last activity",
];

export class RunsPage {
  constructor(main) {
    setChildren(main, (this.body = h("section.runs")));
  }

  async refresh() {
    const { store, runs, faults: readErrors } = await fetchJson("api/runs");
    if (!this.body.isConnected) return;
    setChildren(document.querySelector("#page-context"), store);
    runs.sort((a, b) => (b.last_activity ?? "").localeCompare(a.last_activity ?? ""));
    renderIfChanged(this.body, [runs.map((run) => ({ ...run, time: 0 })), readErrors], () => [
      h("h1", {}, "Runs"),
      runs.length
        ? h(
            "table",
            {},
            h(
              "thead",
              {},
              h(
                "tr",
                {},
                COLUMNS.map((name) => h("th", {}, name)),
              ),
            ),
            h("tbody", {}, runs.map(renderRunRow)),
          )
        : h("p.muted", {}, "This store has no runs yet. They appear here as soon as they are planned."),
      Object.entries(readErrors).map(([name, errorMessage]) =>
        h("p.error", {}, `${name} cannot be read: ${errorMessage}`),
      ),
    ]);
  }
}

function renderRunRow(run) {
  const counts = Object.fromEntries(
    Object.keys(Object.values(run.steps)[0]).map((state) => [state, countTasks(run, state)]),
  );
  const renderStateCount = (state) => h(counts[state] ? `b.${state}` : "span.muted", {}, formatNumber(counts[state]));
  const subtitle = [run.product, run.year, `${formatNumber(run.imagery_km2)} km²`].filter(Boolean).join(" · ");
  const cells = [
    [h("a", { href: buildHashUrl({ run: run.name }) }, run.name), h("small", {}, subtitle)],
    renderBadge(run.state),
    renderProgressBar(counts),
    `${formatNumber(run.tiles_done)} of ${formatNumber(run.tiles)}`,
    renderStateCount("failed"),
    renderStateCount("stalled"),
    formatThroughput(run),
    formatDuration(run.left_s),
    formatUsd(run.cost_usd),
    run.last_activity ? formatTimestamp(run.last_activity) : "–",
  ];
  return h(
    "tr",
    {},
    cells.map((cell) => h("td", {}, cell)),
  );
}
