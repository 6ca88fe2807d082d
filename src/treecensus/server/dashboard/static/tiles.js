// Map layer of a run's tile status, and its legend.
import { formatNumber, h, renderProgressBar } from "./dom.js";

const STATE_COLOURS = { failed: "#d6403a", stalled: "#f0a23b", done: "#2f9e6b" };
// Indexed by step; later steps are darker.
const STATE_COLOURS_BY_STEP = {
  pending: ["#d9dedb", "#c4e3cf", "#8fcca8"],
  running: ["#7db8f5", "#2f7de1", "#1b4597"],
};
const getStateColour = (stepIndex, state) =>
  STATE_COLOURS[state] ?? STATE_COLOURS_BY_STEP[state][Math.min(stepIndex, 2)];

export function getTileBounds(name) {
  const south = Number(name.slice(1, 3)) * (name[0] === "S" ? -1 : 1);
  const west = Number(name.slice(4)) * (name[3] === "W" ? -1 : 1);
  return L.latLngBounds([south, west], [south + 1, west + 1]);
}

export class TileStatusLayer {
  constructor(onSelect) {
    Object.assign(this, { onSelect, rectangles: new Map(), group: L.layerGroup(), markers: L.layerGroup() });
    this.selectionOutline = L.rectangle(
      [
        [0, 0],
        [0, 0],
      ],
      { color: "#14241c", weight: 2.5, fill: false, interactive: false },
    );
    this.group.addLayer(this.markers);
  }

  renderTiles(run, selectedTile) {
    const stepNames = Object.keys(run.steps);
    const tileStyles = new Map(run.without_imagery.map((name) => [name, ["#ffffff", "no imagery"]]));
    for (const [name, [stepIndex, stateIndex]] of Object.entries(run.stages)) {
      const state = run.states[stateIndex];
      tileStyles.set(name, [
        getStateColour(stepIndex, state),
        state === "done" ? state : `${stepNames[stepIndex]} ${state}`,
      ]);
    }
    for (const [name, rectangle] of this.rectangles) {
      if (!tileStyles.has(name) && this.rectangles.delete(name)) this.group.removeLayer(rectangle);
    }
    for (const [name, [fillColor, label]] of tileStyles) {
      const rectangle = this.rectangles.get(name) ?? this.addTile(name, name in run.stages);
      if (rectangle.label !== label) rectangle.setStyle({ fillColor });
      rectangle.label = label;
    }
    this.markers.clearLayers();
    const markerStyle = {
      radius: 3.5,
      color: "#fff",
      weight: 1,
      fillColor: "#7b3fb8",
      fillOpacity: 1,
      interactive: false,
    };
    for (const name of Object.keys(run.flags))
      L.circleMarker(getTileBounds(name).getCenter(), markerStyle).addTo(this.markers);
    if (tileStyles.has(selectedTile)) this.selectionOutline.setBounds(getTileBounds(selectedTile)).addTo(this.markers);
  }

  addTile(name, isPlanned) {
    const rectangle = L.rectangle(getTileBounds(name), { color: "#fff", weight: 0.5, fillOpacity: 0.9 });
    rectangle.bindTooltip(() => h("span", {}, h("b", {}, name), ` ${rectangle.label}`), { sticky: true });
    if (isPlanned) rectangle.on("click", () => this.onSelect(name));
    this.rectangles.set(name, rectangle.addTo(this.group));
    return rectangle;
  }
}

// Render a table of tile counts by step and state, using the map's colours.
export function renderTileLegend(run) {
  const states = ["pending", "running", "stalled", "failed"];
  const stages = Object.values(run.stages);
  const renderLegendEntry = (stepIndex, state, count) =>
    h(
      count ? "span.legend-entry" : "span.legend-entry.empty",
      {},
      h("i", { style: { background: getStateColour(stepIndex, state) } }),
      formatNumber(count),
    );
  const renderCountCell = (stepIndex, state) =>
    h(
      "td",
      {},
      renderLegendEntry(
        stepIndex,
        state,
        stages.filter(([tileStepIndex, stateIndex]) => tileStepIndex === stepIndex && run.states[stateIndex] === state)
          .length,
      ),
    );
  const rows = Object.entries(run.steps).map(([name, counts], stepIndex) => [
    h(
      "tr",
      {},
      h("th", {}, name),
      states.map((state) => renderCountCell(stepIndex, state)),
    ),
    h("tr", {}, h("td", { colSpan: 5 }, renderProgressBar(counts))),
  ]);
  const headerRow = h(
    "tr",
    {},
    h("td"),
    ["waiting", ...states.slice(1)].map((state) => h("td.muted", {}, state)),
  );
  return h(
    "table.legend",
    {},
    headerRow,
    rows,
    h("tr", {}, h("th", {}, "done"), h("td", { colSpan: 4 }, renderLegendEntry(0, "done", run.tiles_done))),
  );
}
