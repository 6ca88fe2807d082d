// Run page: summary metrics, and a map of either tile status or results.
import {
  buildHashUrl,
  countTasks,
  fetchJson,
  formatDuration,
  formatNumber,
  formatThroughput,
  formatUsd,
  getRunPath,
  h,
  renderBadge,
  renderIfChanged,
  setChildren,
} from "./dom.js";
import { ResultsView } from "./results.js";
import { renderTileHistory } from "./tile-history.js";
import { TileStatusLayer, getTileBounds, renderTileLegend } from "./tiles.js";

const MAX_LIST_ITEMS = 60;
const toLatLngBounds = ([west, south, east, north]) => L.latLngBounds([south, west], [north, east]);
const mergeBounds = (boundsList) => boundsList.reduce((merged, bounds) => merged.extend(bounds), L.latLngBounds([]));

export class RunPage {
  constructor(main, name) {
    Object.assign(this, { name, header: h("section.head"), sidebar: h("aside"), statusPanel: h("div") });
    const mapContainer = h("div", { id: "map" });
    setChildren(main, this.header, h("section.body", {}, mapContainer, this.sidebar));
    setChildren(document.querySelector("#page-context"), name);
    this.map = L.map(mapContainer, { preferCanvas: true, maxZoom: 21, minZoom: 1, zoomSnap: 0.25 }).setView([0, 0], 2);
    this.map.attributionControl.setPrefix("Leaflet").addAttribution("Natural Earth");
    L.control.scale({ imperial: false }).addTo(this.map);
    this.tiles = new TileStatusLayer((tile) => (location.hash = buildHashUrl({ run: name, tile })));
    this.results = new ResultsView(this.map);
    this.renderCountries();
  }

  async renderCountries() {
    this.map.createPane("land").style.zIndex = 100;
    this.map.createPane("borders").style.cssText = "z-index: 450; pointer-events: none";
    const { rings } = await fetchJson("static/countries.json");
    if (this.isClosed) return;
    const createPolygonLayer = (pane, style) =>
      L.polygon(
        rings.map((ring) => [ring]),
        { renderer: L.canvas({ pane }), interactive: false, ...style },
      );
    createPolygonLayer("land", { stroke: false, fillColor: "#f6f5ef", fillOpacity: 1, fillRule: "nonzero" }).addTo(
      this.map,
    );
    const borders = createPolygonLayer("borders", { color: "#56665e", weight: 0.7, opacity: 0.6, fill: false });
    // Hide the country outlines at high zoom, where their low resolution would be misleading.
    const updateBasemap = () => {
      const isLowZoom = this.map.getZoom() < 9;
      isLowZoom ? borders.addTo(this.map) : borders.remove();
      this.map.getPane("land").hidden = !isLowZoom;
      this.map.getContainer().classList.toggle("high-zoom", !isLowZoom);
    };
    this.map.on("zoomend", updateBasemap);
    updateBasemap();
  }

  close() {
    this.isClosed = true;
    this.results.run = null;
    this.map.remove();
  }

  async refresh() {
    const { routeParams } = this;
    const path = getRunPath(this.name);
    const [run, tile] = await Promise.all([
      fetchJson(path),
      routeParams.tile && fetchJson(`${path}/tiles/${encodeURIComponent(routeParams.tile)}`),
    ]);
    if (this.isClosed || routeParams !== this.routeParams) return;
    const isResultsView = routeParams.view === "results";
    const metrics = this.formatMetrics(run);
    renderIfChanged(this.header, [metrics, run.state, isResultsView], () =>
      this.renderHeader(run, metrics, isResultsView),
    );
    const panel = isResultsView ? this.results.panel : this.statusPanel;
    if (this.sidebar.firstChild !== panel) setChildren(this.sidebar, panel);
    this.fitViewport(run, isResultsView, tile);
    if (isResultsView) {
      this.tiles.group.remove();
    } else {
      this.tiles.group.addTo(this.map);
      this.tiles.renderTiles(run, routeParams.tile);
      const panelState = tile ? [tile, run.flags[tile.name]] : [run.stages, run.flags, run.unchecked, run.summary];
      renderIfChanged(this.statusPanel, panelState, () =>
        tile ? renderTileHistory(run, tile) : this.renderOverview(run),
      );
    }
    await this.results.renderRun(isResultsView ? run : null);
    this.map.getContainer().dataset.tiles = this.tiles.rectangles.size;
  }

  fitViewport(run, isResultsView, tile) {
    const viewKey = isResultsView ? `results ${tile?.name}` : "tiles";
    if (viewKey === this.viewKey) return;
    this.viewKey = viewKey;
    const tileBounds = mergeBounds(Object.keys(run.stages).map(getTileBounds));
    const footprints = tile?.bounds ? [tile.bounds] : run.footprints;
    const bounds = isResultsView && footprints.length ? mergeBounds(footprints.map(toLatLngBounds)) : tileBounds;
    this.map
      .invalidateSize()
      .fitBounds(bounds, { padding: [16, 16], animate: false, maxZoom: isResultsView ? 19 : 6.5 });
  }

  formatMetrics(run) {
    return {
      "Tiles done": `${formatNumber(run.tiles_done)} of ${formatNumber(run.tiles)}`,
      Failed: formatNumber(countTasks(run, "failed")),
      Stalled: formatNumber(countTasks(run, "stalled")),
      Throughput: formatThroughput(run),
      ...(run.state === "running"
        ? { "Time left": formatDuration(run.left_s) }
        : { "Time worked": formatDuration(run.busy_s) }),
      "Cost, estimated": formatUsd(run.cost_usd),
    };
  }

  renderHeader(run, metrics, isResultsView) {
    const subtitleParts = [run.product, run.year, `${formatNumber(run.imagery_km2)} km²`, `model ${run.model}`].filter(
      Boolean,
    );
    const renderTab = (text, isActive, routeParams) =>
      h(isActive ? "a.active" : "a", { href: buildHashUrl({ run: run.name, ...routeParams }) }, text);
    const getMetricSelector = (name, value) =>
      ["Failed", "Stalled"].includes(name) && value !== "0" ? `b.${name.toLowerCase()}` : "b";
    return [
      h("div.title", {}, h("h1", {}, run.name, renderBadge(run.state)), h("small", {}, subtitleParts.join(" · "))),
      Object.entries(metrics).map(([name, value]) =>
        h("div.metric", {}, h(getMetricSelector(name, value), {}, value), h("small", {}, name)),
      ),
      h("nav.tabs", {}, renderTab("Tiles", !isResultsView), renderTab("Results", isResultsView, { view: "results" })),
    ];
  }

  renderOverview(run) {
    const stepNames = Object.keys(run.steps);
    const renderTileLink = (tile, text = tile) => h("a", { href: buildHashUrl({ run: run.name, tile }) }, text);
    const renderTruncatedList = (rows) =>
      h(
        "ul.tiles",
        {},
        rows.slice(0, MAX_LIST_ITEMS),
        rows.length > MAX_LIST_ITEMS && h("li.muted", {}, `and ${formatNumber(rows.length - MAX_LIST_ITEMS)} more`),
      );
    const failedOrStalledItems = Object.entries(run.stages)
      .filter(([, [, stateIndex]]) => ["failed", "stalled"].includes(run.states[stateIndex]))
      .map(([tile, [stepIndex, stateIndex]]) =>
        h(
          "li",
          {},
          renderTileLink(tile),
          h("span.muted", {}, stepNames[stepIndex]),
          renderBadge(run.states[stateIndex]),
        ),
      );
    const flaggedItems = Object.entries(run.flags).map(([tile, flags]) =>
      h(
        "li",
        {},
        renderTileLink(tile),
        [...new Set(flags.map(([kind]) => kind))].map((kind) => h("span.badge.flag", {}, kind)),
      ),
    );
    return [
      h("h3", {}, "Tiles by step"),
      renderTileLegend(run),
      run.summary && h("ul.tiles", {}, h("li", {}, renderTileLink("run", "Summary"), renderBadge(run.summary))),
      run.without_imagery.length > 0 &&
        h(
          "p.muted",
          {},
          `${formatNumber(run.without_imagery.length)} tiles of the area have no imagery, and are white.`,
        ),
      failedOrStalledItems.length > 0 && [h("h3", {}, "Need attention"), renderTruncatedList(failedOrStalledItems)],
      h("h3", {}, "Quality flags"),
      flaggedItems.length ? renderTruncatedList(flaggedItems) : !run.unchecked && h("p.muted", {}, "None."),
      run.unchecked > 0 && h("p.muted", {}, `Checking ${formatNumber(run.unchecked)} tiles…`),
    ];
  }
}
