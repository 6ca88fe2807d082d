// Entry point: renders the page selected by the URL hash, and refreshes it periodically.
import { setChildren } from "./dom.js";
import { RunPage } from "./run.js";
import { RunsPage } from "./runs.js";

const REFRESH_INTERVAL_MS = 3000;
const noticeElement = document.querySelector("#notice");
let page, refreshTimer;

async function refreshPage() {
  try {
    if (!document.hidden || !page.isRendered) await page.refresh();
    page.isRendered = true;
    setChildren(noticeElement);
  } catch (error) {
    setChildren(noticeElement, `Refresh failed: ${error.message}`);
  }
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

function handleRouteChange() {
  const routeParams = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!page || page.name !== routeParams.run) {
    page?.close?.();
    const main = document.querySelector("main");
    page = routeParams.run ? new RunPage(main, routeParams.run) : new RunsPage(main);
    document.title = [routeParams.run, "treecensus"].filter(Boolean).join(" · ");
  }
  page.routeParams = routeParams;
  refreshPage();
}

addEventListener("hashchange", handleRouteChange);
handleRouteChange();
