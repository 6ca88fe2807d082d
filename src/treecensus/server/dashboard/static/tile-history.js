// Tile history panel: steps, attempts, lineage, source scenes, and the command that completes the tile.
import {
  buildHashUrl,
  formatDuration,
  formatNumber,
  formatTimestamp,
  formatUsd,
  h,
  renderBadge,
  renderPropertyList,
} from "./dom.js";

const renderItemLink = ({ collection, id }, text = id) =>
  h("a", { href: `stac/collections/${encodeURIComponent(collection)}/items/${encodeURIComponent(id)}` }, text);

export const renderQualityFlag = ([kind, text]) => h("p.flag", {}, h("b", {}, kind), " ", text);

export function renderTileHistory(run, tile) {
  const clearPct = tile.steps[0]?.results?.clear_pct;
  const backLink = h("a.align-right", { href: buildHashUrl({ run: run.name }) }, "All tiles");
  const resultsUrl = buildHashUrl({ run: run.name, view: "results", tile: tile.name });
  return [
    h("h2", {}, tile.bounds ? tile.name : "Summary", backLink),
    tile.bounds && tile.steps[0].item && h("p", {}, h("a", { href: resultsUrl }, "See it on the results map")),
    (run.flags[tile.name] ?? []).map(renderQualityFlag),
    tile.steps.map(renderStep),
    tile.command && [
      h("h3", {}, "To finish it"),
      h("pre.command", {}, tile.command),
      h("p.muted", {}, "Starting the run again does the same. Do that if its files have changed."),
    ],
    tile.bounds && [
      h("h3", {}, `Scenes (${formatNumber(tile.scene_count)})`),
      clearPct !== undefined &&
        h("p", {}, `Cloud and gaps leave ${formatNumber(100 - clearPct)} % of its land unobserved.`),
      h(
        "ul.scenes",
        {},
        tile.scenes.map((scene) =>
          h("li", {}, h("span", {}, scene.name), h("span.muted", {}, String(scene.date ?? ""))),
        ),
      ),
    ],
  ];
}

function renderStep({ name, state, seconds, failure, attempts, item, sources, results }) {
  return h(
    "section.step",
    {},
    h("h4", {}, name, renderBadge(state), h("span.align-right", {}, item && formatDuration(seconds))),
    failure && h("p.error", {}, failure.message),
    attempts.map((attempt, index) => renderAttempt(attempt, index, failure)),
    item && !attempts.length && h("p.muted", {}, "Reused from an earlier run."),
    item &&
      h(
        "details",
        {},
        h("summary", {}, "Results and lineage"),
        renderPropertyList(results),
        h("p", {}, renderItemLink(item, "STAC item"), sources.length > 0 && ", made from:"),
        h(
          "ul",
          {},
          sources.map((source) => h("li", {}, renderItemLink(source))),
        ),
      ),
  );
}

function renderAttempt(
  { state, started, beat: lastHeartbeat, seconds, progress, worker, cost_usd, error, argo: argoUrl },
  index,
  failure,
) {
  const outcome =
    { running: `at ${Math.round(100 * progress)} %`, stalled: `no heartbeat since ${formatTimestamp(lastHeartbeat)}` }[
      state
    ] ?? state;
  return h(
    "div.attempt",
    {},
    h("span", {}, `Attempt ${index + 1}: ${outcome}, ${formatDuration(seconds)}, ${formatUsd(cost_usd)}`),
    argoUrl && h("a.align-right", { href: argoUrl }, "Argo"),
    h("small", {}, `${formatTimestamp(started)} on ${worker}`),
    error && error !== failure?.message && h("small.failed", {}, error),
  );
}
