// The list of jobs.

import { get, query } from "./api.js";
import { h } from "./dom.js";
import { KINDS } from "./fields.js";
import { badge, chips, condition, editLink, empty, jobLink, pager, table, tone, when } from "./widgets.js";

const STATES = [
  "failing",
  "running",
  "scheduled",
  "paused",
  "suspended",
  "invalid",
  "manual",
  "done",
  "failed",
  "deleted",
];
const STRIP = 20;

let typing = 0;

/** @param {string[]} statuses The oldest first. @returns {HTMLElement} */
function strip(statuses) {
  const label = `${statuses.filter((status) => status === "succeeded").length} of the last ${statuses.length} runs succeeded`;
  const blanks = Array.from({ length: STRIP - statuses.length }, () => h("i"));
  const cells = statuses.map((status) => h("i", { class: tone(status), title: status.replace("_", " ") }));
  return h("span", { class: "strip", role: "img", "aria-label": label }, blanks, cells);
}

/** @param {string} _id @param {Record<string, string>} parameters @returns {Page} */
export function jobsPage(_id, parameters) {
  const { search = "", state = "", kind = "", after } = parameters;
  /** @type {{jobs: JobSummary[], next: string | null}} */
  let page;
  /** @type {Map<number, string[]>} */
  let outcomes;

  async function load() {
    /** @type {typeof page} */
    const fresh = await get("jobs", { search, kind, after, ...(state === "failing" ? { failing: true } : { state }) });
    /** @type {{job_id: number, statuses: string[]}[]} */
    const strips = fresh.jobs.length ? await get("outcomes", { job_ids: fresh.jobs.map((job) => job.id) }) : [];
    page = fresh;
    outcomes = new Map(strips.map(({ job_id, statuses }) => [job_id, statuses]));
  }

  /** @param {JobSummary} job @returns {HTMLElement} */
  function row(job) {
    const cells = [
      [
        jobLink(job.id, job.name),
        h("small", {}, h("span", { class: "kind" }, job.kind), job.description ?? job.command),
      ],
      h("span", { title: job.problem }, badge(condition(job))),
      h("span", { class: "clip", title: job.schedule }, job.schedule),
      when(job.next_run_at),
      when(job.last_run_at),
      strip(outcomes.get(job.id) ?? []),
    ];
    return h(
      "tr",
      { "data-key": job.id },
      cells.map((cell) => h("td", {}, cell)),
    );
  }

  function show() {
    const list = page.jobs.length
      ? table("jobs", ["Job", "State", "Schedule", "Next run", "Last run", "Recent runs"], page.jobs.map(row))
      : search || state || kind || after
        ? empty("No job matches", h("a", { href: "#/jobs" }, "Clear the filters"))
        : empty("No jobs yet", h("p", {}, "A job is a row of chime.cron_jobs. Add one here, or from any SQL client."));
    const choices = (/** @type {string[]} */ words, /** @type {string} */ all) =>
      /** @type {[string, string][]} */ ([["", all], ...words.map((word) => [word, word])]);
    return [
      h(
        "div",
        { class: "heading" },
        h("h1", {}, "Jobs"),
        searchBox(parameters),
        editLink("New job", "#/jobs/new", "primary"),
      ),
      h(
        "div",
        { class: "filters" },
        chips("#/jobs", parameters, "state", choices(STATES, "all")),
        chips("#/jobs", parameters, "kind", choices(Object.keys(KINDS), "any kind")),
      ),
      h("div", { class: "card flush" }, list),
      pager("#/jobs", parameters, "after", page.next),
    ];
  }

  return { title: "Jobs", load, show };
}

/** @param {Record<string, string>} parameters @returns {HTMLElement} */
function searchBox(parameters) {
  const oninput = (/** @type {Event} */ event) => {
    const box = /** @type {HTMLInputElement} */ (event.target);
    const search = () =>
      box.isConnected && location.replace(`#/jobs${query({ ...parameters, after: null, search: box.value })}`);
    clearTimeout(typing);
    typing = setTimeout(search, 150);
  };
  // While it has the focus, the box is ahead of the address. Otherwise a new key lets a link change its text.
  const typed = document.activeElement?.id === "search" && document.activeElement.getAttribute("data-key");
  const key = typed || `search ${parameters.search ?? ""}`;
  const label = "Search names and descriptions";
  return h("input", {
    id: "search",
    type: "search",
    value: parameters.search,
    placeholder: label,
    "aria-label": label,
    "data-key": key,
    oninput,
  });
}
