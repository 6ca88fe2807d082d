// Results view: imagery, raster layers and crowns on the map, with a swipe comparison against a second run.
import { fetchJson, formatNumber, getRunPath, h, renderIfChanged, renderPropertyList, setChildren } from "./dom.js";

const DEFAULT_CROWN_COLOUR = "#ffe14d";

// The map layers of one run, in a separate Leaflet pane so that they can be clipped together.
class RunLayers {
  constructor(map, pane) {
    Object.assign(this, { map, pane, rasterLayers: [] });
    this.element = map.createPane(pane);
    const getCrownStyle = ({ properties }) => ({
      color: this.getCrownColour(properties[this.crownStyle.column]),
      weight: 1.5,
      fillOpacity: 0.08,
    });
    map.createPane(`${pane}-crowns`, this.element);
    this.crowns = L.geoJSON(null, { style: getCrownStyle, renderer: L.canvas({ pane: `${pane}-crowns` }) }).addTo(map);
    this.crowns.bindPopup(({ feature }) => renderPropertyList(feature.properties), { minWidth: 240 });
  }

  getCrownColour(crownClass) {
    return this.crownStyle.colours[crownClass] ?? DEFAULT_CROWN_COLOUR;
  }

  showLayers(run, settings) {
    const layer = run?.results.layers.find(({ name }) => name === settings.layer);
    const layerSpecs = run
      ? [
          settings.imagery && run.results.imagery !== null && ["imagery", run.results.imagery],
          layer && [layer.name, layer.min_zoom],
        ]
      : [];
    [0, 1].forEach((index) => {
      const [name, minZoom] = layerSpecs[index] || [];
      const url = name && `${getRunPath(run.name)}/layers/${name}/{z}/{x}/{y}.png?v=${run.version}`;
      if (this.rasterLayers[index]?.url !== url) {
        this.rasterLayers[index]?.remove();
        const options = {
          pane: this.pane,
          minZoom,
          maxZoom: 21,
          zIndex: index,
          noWrap: true,
          bounds: [
            [-85, -180],
            [85, 180],
          ],
          updateWhenZooming: false,
        };
        this.rasterLayers[index] = url && Object.assign(L.tileLayer(url, options).addTo(this.map), { url });
      }
    });
    this.rasterLayers[1]?.setOpacity(settings.opacity);
    return this.showCrowns(settings.crowns && run?.results.crowns && this.map.getZoom() >= run.results.crowns && run);
  }

  async showCrowns(run) {
    const viewBounds = this.map.getBounds().pad(0.05);
    const bboxParams = new URLSearchParams({
      west: viewBounds.getWest(),
      south: viewBounds.getSouth(),
      east: viewBounds.getEast(),
      north: viewBounds.getNorth(),
    });
    const path = run && `${getRunPath(run.name)}/crowns?${bboxParams}&v=${run.version}`;
    if (path === this.requestedPath) return;
    this.requestedPath = path;
    const response = path
      ? await fetchJson(path).catch((error) => ({ features: [], errorMessage: error.message }))
      : { features: [] };
    if (path !== this.requestedPath) return;
    this.crownStyle = run?.results?.crown_style;
    this.crowns.clearLayers().addData(response.features);
    this.crownStatusText =
      response.errorMessage ??
      (response.too_many
        ? "Too many to draw: zoom in."
        : path
          ? `${formatNumber(response.features.length)} in view.`
          : "Zoom in to see them.");
  }
}

export class ResultsView {
  constructor(map) {
    this.map = map;
    this.runLayers = [new RunLayers(map, "left"), new RunLayers(map, "right")];
    this.settings = { imagery: true, crowns: true, opacity: 0.75, other: "" };
    this.panel = h("div");
    this.legend = h("div");
    this.swipeFraction = 0.5;
    this.labels = [h("span"), h("span")];
    const slider = h("input", { type: "range", min: 0, max: 1, step: 0.002, value: 0.5, ariaLabel: "Swipe" });
    slider.oninput = () => this.clipPanes((this.swipeFraction = slider.valueAsNumber));
    this.swipe = h("div.swipe", { hidden: true }, (this.divider = h("div.divider", {}, this.labels)), slider);
    L.DomEvent.disableClickPropagation(slider).on(slider, "pointerdown", L.DomEvent.stopPropagation);
    map.getContainer().append(this.swipe);
    map.on("move resize", () => this.clipPanes()).on("moveend", () => this.run && this.renderLayers());
  }

  // If `run` is null, remove all result layers from the map.
  async renderRun(run) {
    this.run = run;
    if (run) {
      const { layers } = run.results;
      this.settings.layer ??= (
        layers.find(({ name }) => !name.endsWith("m") || name.endsWith("-100m")) ?? layers[0]
      )?.name;
      const otherRunNames = (await fetchJson("api/runs")).runs
        .map(({ name }) => name)
        .filter((name) => name !== run.name);
      renderIfChanged(this.panel, [run.results, run.totals, otherRunNames], () =>
        this.renderControls(run, otherRunNames),
      );
    }
    await this.loadComparisonRun();
  }

  async loadComparisonRun() {
    this.comparisonRun = this.run && this.settings.other ? await fetchJson(getRunPath(this.settings.other)) : null;
    await this.renderLayers();
  }

  async renderLayers() {
    const runs = [this.run, this.run && this.comparisonRun];
    this.swipe.hidden = !runs[1];
    runs.forEach((run, index) => setChildren(this.labels[index], run?.name));
    this.clipPanes();
    await Promise.all(runs.map((run, index) => this.runLayers[index].showLayers(run, this.settings)));
    if (this.run) setChildren(this.legend, this.renderLegend());
  }

  clipPanes() {
    const size = this.map.getSize();
    const [topLeft, bottomRight] = [[0, 0], size].map((corner) => this.map.containerPointToLayerPoint(corner));
    const dividerX = topLeft.x + size.x * this.swipeFraction;
    const getClipRect = (left, right) =>
      this.swipe.hidden ? "" : `rect(${topLeft.y}px, ${right}px, ${bottomRight.y}px, ${left}px)`;
    this.runLayers[0].element.style.clip = getClipRect(topLeft.x, dividerX);
    this.runLayers[1].element.style.clip = getClipRect(dividerX, bottomRight.x);
    this.divider.style.left = `${100 * this.swipeFraction}%`;
  }

  renderControls({ results, totals }, otherRunNames) {
    const bindSetting = (element, name, property) => {
      Object.assign(element, { name, [property]: this.settings[name] ?? "" });
      element.oninput = () => this.loadComparisonRun((this.settings[name] = element[property]));
      return element;
    };
    const renderCheckbox = (name, labelText) =>
      h("label.check", {}, bindSetting(h("input", { type: "checkbox" }), name, "checked"), labelText);
    const renderSelect = (name, labelText, options) =>
      h(
        "label",
        {},
        labelText,
        bindSetting(
          h(
            "select",
            {},
            [["", "None"], ...options].map(([value, title]) => h("option", { value }, title)),
          ),
          name,
          "value",
        ),
      );
    const { state, ...totalValues } = totals ?? {};
    return [
      h("h3", {}, "Layers"),
      results.imagery !== null && renderCheckbox("imagery", "Imagery"),
      results.crowns && renderCheckbox("crowns", "Single crowns"),
      results.layers.length
        ? [
            renderSelect(
              "layer",
              "Map",
              results.layers.map(({ name, title }) => [name, title]),
            ),
            h(
              "label",
              {},
              "Opacity",
              bindSetting(h("input", { type: "range", min: 0, max: 1, step: 0.05 }), "opacity", "value"),
            ),
          ]
        : h("p.muted", {}, "Maps appear when the run is summarized."),
      otherRunNames.length > 0 &&
        renderSelect(
          "other",
          "Swipe to",
          otherRunNames.map((name) => [name, name]),
        ),
      this.legend,
      totals && [
        h("h3", {}, state === "partial" ? "Totals of the tiles that are done" : "Totals"),
        renderPropertyList(totalValues),
      ],
    ];
  }

  renderLegend() {
    const { results } = this.run;
    const layer = results.layers.find(({ name }) => name === this.settings.layer);
    const renderLegendEntry = (background, labelText) =>
      h("span.legend-entry", {}, h("i", { style: { background } }), labelText);
    const renderZoomHint = (minZoom, description) =>
      this.map.getZoom() < minZoom && h("p.muted", {}, `Zoom in to see ${description}.`);
    const [runLayers] = this.runLayers;
    const crownClasses = new Set(
      runLayers.crowns.getLayers().map(({ feature }) => feature.properties[runLayers.crownStyle.column]),
    );
    return [
      layer && [
        h("h3", {}, layer.title),
        layer.colours.length
          ? [
              h("div.ramp", { style: { background: `linear-gradient(to right, ${layer.colours})` } }),
              h(
                "div.ticks",
                {},
                h("span", {}, "0"),
                h("span.muted", {}, layer.unit),
                h("span", {}, formatNumber(layer.top)),
              ),
            ]
          : h(
              "p.crowns",
              {},
              layer.keys.map(([colour, label]) => renderLegendEntry(colour, label)),
            ),
        renderZoomHint(layer.min_zoom, "this map"),
        this.comparisonRun &&
          !this.comparisonRun.results.layers.some(({ name }) => name === layer.name) &&
          h("p.muted", {}, `${this.comparisonRun.name} has no such map.`),
      ],
      this.settings.crowns &&
        results.crowns && [
          h("h3", {}, "Crowns"),
          h(
            "p.crowns",
            {},
            [...crownClasses]
              .sort()
              .map((crownClass) => renderLegendEntry(runLayers.getCrownColour(crownClass), crownClass ?? "crown")),
            h("span.muted", {}, runLayers.crownStatusText),
          ),
        ],
      this.settings.imagery && renderZoomHint(results.imagery, "the imagery"),
    ];
  }
}
