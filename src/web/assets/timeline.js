// Lanes of recent runs and coming slots, which drift past the present.

import { h, svg } from "./dom.js";
import { now } from "./feed.js";
import { clock, duration, MINUTE, moment, plural, relative } from "./format.js";
import { jobLink, tone } from "./widgets.js";

// As in the server's timeline.
const BEHIND = 10 * MINUTE;
const AHEAD = 5 * MINUTE;
const SHORTEST_MARK = 3200;
const TICK = 2 * MINUTE;

/** @param {number} ms @returns {string} */
function percent(ms) {
  return `${((100 * ms) / (BEHIND + AHEAD)).toFixed(2)}%`;
}

/** @param {Mark} mark @param {number} present @returns {SVGElement} */
function drawMark({ id, status, runs, from, to }, present) {
  const length = (to ?? present) - from;
  const width = Math.max(length, SHORTEST_MARK);
  const x = Math.min(from, present - width) - (present - BEHIND);
  const title = `${moment(from)} · ${status.replace("_", " ")} · ${runs > 1 ? `one of ${plural(runs, "run")}` : duration(length)}`;
  const shape = svg("rect", {
    x: percent(x),
    y: "20%",
    width: percent(width),
    height: "60%",
    rx: 1.5,
    class: `mark ${tone(status)}`,
  });
  return svg("a", { href: `#/runs/${id}`, tabindex: -1, "data-key": `${id}` }, svg("title", {}, title), shape);
}

/** @param {Lane[]} lanes @returns {HTMLElement} */
export function timeline(lanes) {
  const present = now();
  const at = (/** @type {number} */ time) => percent(time - present + BEHIND);
  const first = Math.ceil((present - BEHIND) / TICK) * TICK;
  const ticks = Array.from({ length: 8 }, (_, index) => first + index * TICK).filter((tick) => tick < present + AHEAD);
  const upright = (/** @type {number} */ time, /** @type {string} */ name) =>
    svg("line", { x1: at(time), x2: at(time), y1: 0, y2: "100%", class: name });

  const rows = lanes.map(({ id, name, marks, slots }) => {
    const coming = slots.filter((slot) => slot > present);
    const runs = marks.reduce((sum, mark) => sum + mark.runs, 0);
    const next = coming.length ? `next ${relative(coming[0])}` : "no slot to come";
    const lane = svg(
      "svg",
      { role: "img", "aria-label": `${plural(runs, "recent run")}, ${next}` },
      svg("rect", { x: at(present), width: percent(AHEAD), height: "100%", class: "future" }),
      svg(
        "g",
        {},
        ticks.map((tick) => upright(tick, "grid")),
      ),
      svg(
        "g",
        {},
        marks.map((mark) => drawMark(mark, present)),
      ),
      svg(
        "g",
        {},
        coming.map((slot) =>
          svg("rect", { x: at(slot), y: "32%", width: percent(SHORTEST_MARK), height: "36%", rx: 1.5, class: "slot" }),
        ),
      ),
      !(coming[0] < present + AHEAD) && svg("text", { x: "99%", y: "50%", class: "beyond" }, next),
      upright(present, "now"),
    );
    return h("div", { class: "lane", "data-key": id }, jobLink(id, name), lane);
  });
  const clear = ticks.filter((tick) =>
    [present, present - BEHIND, present + AHEAD].every((other) => Math.abs(tick - other) > 0.6 * MINUTE),
  );
  const axis = svg(
    "svg",
    { "aria-hidden": "true" },
    svg("text", { x: at(present), y: "60%", class: "present" }, "now"),
    clear.map((tick) => svg("text", { x: at(tick), y: "60%", class: tick % (2 * TICK) ? "minor" : "" }, clock(tick))),
  );
  return h("div", { class: "timeline" }, rows, h("div", { class: "lane axis" }, h("span"), axis));
}
