// Lists of runs.

import { get } from "./api.js";
import { h } from "./dom.js";
import { duration, moment, plural, runTime } from "./format.js";
import { badge, chips, empty, jobLink, pager, table, when } from "./widgets.js";

/** @type {[string, string][]} */
export const STATUS_FILTERS = [
  ["", "all"],
  ["failed,timed_out,lost", "failed"],
  ["running,pending", "in progress"],
  ["missed,skipped", "not run"],
  ["cancelled", "cancelled"],
];

/** @param {Run} run @returns {string} */
function remarks({ origin, attempt, shard, slots }) {
  const all = [
    origin !== "schedule" && origin,
    attempt > 1 && `attempt ${attempt}`,
    shard > 0 && `shard ${shard}`,
    slots > 1 && plural(slots, "slot"),
  ];
  return all.filter(Boolean).join(", ");
}

/** @param {Run[]} runs @param {boolean} withJob @returns {HTMLElement} */
export function runTable(runs, withJob) {
  if (!runs.length) return empty("No runs to show", "They appear here as they start.");
  const rows = runs.map((run) => {
    const took = runTime(run);
    const href = `#/runs/${run.id}`;
    const remark = remarks(run);
    const cells = {
      status: badge(run.status),
      job: withJob && jobLink(run.job_id, run.job_name),
      slot: h("a", { href }, when(run.scheduled_for, moment)),
      took: took === null ? "–" : duration(took),
      result: h(
        "a",
        { href, class: "reason", tabindex: -1 },
        remark && h("span", { class: "kind" }, remark),
        run.error ?? run.output,
      ),
    };
    return h(
      "tr",
      { "data-key": run.id },
      Object.entries(cells).map(([name, cell]) => cell && h("td", { class: name }, cell)),
    );
  });
  return table(
    withJob ? "runs with-job" : "runs",
    ["Status", ...(withJob ? ["Job"] : []), "Slot", "Took", "Output or error"],
    rows,
  );
}

/** @param {string} _id @param {Record<string, string>} parameters @returns {Page} */
export function runsPage(_id, parameters) {
  /** @type {RunPage} */
  let page;
  return {
    title: "Runs",
    async load() {
      page = await get("runs", { status: parameters.status, before: parameters.before });
    },
    show: () => [
      h("div", { class: "heading" }, h("h1", {}, "Runs")),
      h("div", { class: "filters" }, chips("#/runs", parameters, "status", STATUS_FILTERS)),
      h("div", { class: "card flush" }, runTable(page.runs, true)),
      pager("#/runs", parameters, "before", page.next),
    ],
  };
}
