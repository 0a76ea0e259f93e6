// The server's events, and the database's clock.

import { get } from "./api.js";

const PARTS = /** @type {const} */ (["status", "attention", "timeline", "activity", "forecast"]);
// Longer than the server takes to report an outage of the database.
const LONGEST_SILENCE = 15000;

/** @type {Feed} */
export const feed = {};

/** @type {EventSource | undefined} */
let source;
let wanted = "";
let timer = 0;
let clockOffset = 0;

/**
 * Unix milliseconds by the database's clock, since the viewer's may be off.
 * @returns {number}
 */
export function now() {
  return Date.now() + clockOffset;
}

/** @param {boolean} overview */
export function follow(overview) {
  const path = `api/events?overview=${overview}`;
  if (path === wanted) return;
  wanted = path;
  connect();
}

/** @param {string | undefined} trouble */
function announce(trouble) {
  feed.trouble = trouble;
  dispatchEvent(new Event("news"));
}

function connect() {
  source?.close();
  clearTimeout(timer);
  // A browser opens six connections to a host at most, so tabs in the background must not hold any.
  if (document.hidden) return;
  source = new EventSource(wanted);
  expectEvent();
  for (const part of PARTS) {
    source.addEventListener(part, ({ data }) => {
      feed[part] = JSON.parse(data);
      if (part === "status" && feed.status) clockOffset = Date.parse(feed.status.now) - Date.now();
      expectEvent();
      announce(part === "status" ? undefined : feed.trouble);
    });
  }
  source.addEventListener("outage", ({ data }) => {
    expectEvent();
    announce(`The node cannot read the database: ${JSON.parse(data).message}`);
  });
  source.onerror = lost;
}

function expectEvent() {
  clearTimeout(timer);
  timer = setTimeout(lost, LONGEST_SILENCE);
}

function lost() {
  source?.close();
  clearTimeout(timer);
  timer = setTimeout(connect, 2000);
  announce("The node does not answer. Trying again.");
  // An event source hides its status, so this finds out whether the session has ended.
  get("session").catch(() => undefined);
}

document.addEventListener("visibilitychange", connect);
