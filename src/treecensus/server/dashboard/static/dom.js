// DOM, HTTP and formatting utilities. Strings are inserted only as text nodes, never parsed as HTML.

// Create an element from a "tag.class" selector (the hyperscript convention).
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const { style, ...properties } = attributes ?? {};
  Object.assign(element, properties);
  Object.assign(element.style, style);
  return setChildren(element, ...children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(9).filter((child) => child || child === 0));
  return element;
}

// Call `render` only if `state` changed, so that a text selection or an open dropdown persists across refreshes.
export function renderIfChanged(element, state, render) {
  const serializedState = JSON.stringify(state);
  if (element.renderedState !== serializedState) setChildren(element, render());
  element.renderedState = serializedState;
}

export async function fetchJson(path) {
  // Build an absolute URL: fetch() rejects a relative URL that inherits credentials from the page URL.
  const response = await fetch(location.origin + location.pathname + path);
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.description ?? `Request failed with HTTP status ${response.status}.`);
  return body;
}

export const getRunPath = (name) => `api/runs/${encodeURIComponent(name)}`;
export const buildHashUrl = (params) => `#${new URLSearchParams(params)}`;
export const renderBadge = (state) => h(`span.badge.${state}`, {}, state);
export const formatFieldName = (name) =>
  name
    .replaceAll("_", " ")
    .replace(/ pct$/, ", %")
    .replace(/(?<! per) ha$/, ", ha")
    .replace(/ (k?m)2$/, ", $1²");

export function formatNumber(value) {
  if (value === null || value === undefined) return "–";
  if (typeof value !== "number") return typeof value === "object" ? JSON.stringify(value) : String(value);
  const formatOptions = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", formatOptions);
}

export function formatDuration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}

export function formatUsd(usd) {
  if (usd === null) return "–";
  return usd > 0 && usd < 0.01 ? "< $0.01" : usd.toLocaleString("en", { style: "currency", currency: "USD" });
}

export const formatThroughput = (run) => (run.km2_per_hour === null ? "–" : `${formatNumber(run.km2_per_hour)} km²/h`);
export const formatTimestamp = (timestamp) => new Date(timestamp).toLocaleString("sv");
export const countTasks = (run, state) => Object.values(run.steps).reduce((sum, step) => sum + step[state], 0);

export function renderProgressBar(counts) {
  const visibleStates = ["done", "running", "stalled", "failed", "pending"].filter((state) => counts[state]);
  const renderSegment = (state) =>
    h(`i.${state}`, { title: `${counts[state]} ${state}`, style: { flexGrow: counts[state] } });
  return h("div.bar", {}, visibleStates.map(renderSegment));
}

export const renderPropertyList = (properties) =>
  h(
    "dl",
    {},
    Object.entries(properties).map(([name, value]) => [
      h("dt", {}, formatFieldName(name)),
      h("dd", {}, formatNumber(value)),
    ]),
  );
