// Picks the page from the address, and keeps it fresh.

import { ApiError, get, messageOf, send, session } from "./api.js";
import { byId, h, update } from "./dom.js";
import { editorPage } from "./editor.js";
import { feed, follow } from "./feed.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { overviewPage } from "./overview.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { action, empty, notice } from "./widgets.js";

/** @type {[RegExp, (id: string, parameters: Record<string, string>) => Page][]} */
const ROUTES = [
  [/^\/?$/, overviewPage],
  [/^\/jobs$/, jobsPage],
  [/^\/jobs\/new$/, editorPage],
  [/^\/jobs\/(\d+)\/edit$/, editorPage],
  [/^\/jobs\/(\d+)$/, jobPage],
  [/^\/runs$/, runsPage],
  [/^\/runs\/(\d+)$/, runPage],
];

/** @typedef {{page: Page, path: string, ready: boolean, error?: unknown, loading: boolean, due: number, version?: number}} Visit */

/** @type {Visit} */
let visit;
/**
 * The path whose page is on the screen.
 * @type {string | undefined}
 */
let shown;
let frame = 0;

function navigate() {
  const [, path = "", search = ""] = location.hash.match(/^#([^?]*)(.*)$/) ?? [];
  const [pattern, open] = ROUTES.find(([pattern]) => pattern.test(path)) ?? ROUTES[0];
  const page = open(path.match(pattern)?.[1] ?? "", Object.fromEntries(new URLSearchParams(search)));
  visit = { page, path, ready: !page.load, loading: false, due: 0 };
  follow(page.overview ?? false);
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#/${path.split("/")[1] ?? ""}` ? "page" : null;
  }
  refresh();
}

/** Loads after an edit, and otherwise at a pace that slows down when the server does. */
async function refresh() {
  const current = visit;
  const version = feed.status?.global_version;
  draw();
  if (!current.page.load || current.loading || (version === current.version && performance.now() < current.due)) return;
  Object.assign(current, { loading: true, version, due: Number.POSITIVE_INFINITY });
  const began = performance.now();
  try {
    await current.page.load();
    Object.assign(current, { ready: true, error: undefined });
  } catch (error) {
    current.error = error;
    if (error instanceof ApiError && error.kind === "not_found") current.ready = false;
  }
  current.loading = false;
  current.due = Math.min(current.due, began + Math.min(20000, Math.max(900, 100 * (performance.now() - began))));
  if (current === visit) refresh();
}

function draw() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => {
    drawShell();
    if (!visit.ready && !visit.error) return;
    const main = byId("page");
    if (visit.path !== shown) {
      main.replaceChildren();
      scrollTo(0, 0);
      if (shown !== undefined) main.focus({ preventScroll: true });
      shown = visit.path;
    }
    const back = h("p", {}, h("a", { href: "#/jobs" }, "See all jobs"));
    update(main, visit.ready ? visit.page.show() : empty("This cannot be shown", messageOf(visit.error), back));
    document.title = `${visit.page.title} · pgchime`;
  });
}

function drawShell() {
  const { status } = feed;
  const trouble = feed.trouble ?? (visit.ready && visit.error ? messageOf(visit.error) : undefined);
  const resume = action("Resume all", () => send("POST", "resume-all").then(() => "Jobs fire again."));
  byId("live").className = `badge ${trouble ? "bad" : status ? "good" : "idle"}`;
  update(byId("live"), trouble ? "offline" : status ? "live" : "connecting");
  update(
    byId("database"),
    [status?.database, status?.environment, session.read_only && "read-only"].filter(Boolean).join(" · "),
  );
  document.body.classList.toggle("stale", Boolean(trouble));
  update(byId("banner"), [
    trouble && notice("bad", h("span", {}, trouble, " What you see may be out of date.")),
    status?.nodes.length === 0 && notice("bad", "No node is live, so nothing fires. Start one with pgchime run."),
    status?.paused_by &&
      notice("warn", h("span", {}, `${status.paused_by} paused all jobs. Slots are recorded as skipped.`), resume),
  ]);
}

function setUpTheme() {
  const root = document.documentElement;
  const system = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = localStorage.getItem("pgchime-theme") ?? "";
  byId("theme").onclick = () => {
    const other = (root.dataset.theme || system()) === "dark" ? "light" : "dark";
    root.dataset.theme = other === system() ? "" : other;
    localStorage.setItem("pgchime-theme", root.dataset.theme);
  };
}

async function start() {
  setUpTheme();
  Object.assign(session, await get("session"));
  addEventListener("hashchange", navigate);
  addEventListener("news", refresh);
  addEventListener("acted", () => {
    visit.due = 0;
    refresh();
  });
  navigate();
}

start().catch(() => setTimeout(start, 2000));
