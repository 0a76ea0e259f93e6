// One job: where it stands and why, its history, and who changed it.

import { ApiError, get, messageOf, send } from "./api.js";
import { barChart, legend } from "./charts.js";
import { h } from "./dom.js";
import { KINDS } from "./fields.js";
import { count, dateTime, duration, MINUTE, moment, runTime, valueText } from "./format.js";
import { gapsCard } from "./gaps.js";
import { runTable, STATUS_FILTERS } from "./runs.js";
import {
  action,
  badge,
  card,
  chips,
  code,
  condition,
  editLink,
  empty,
  facts,
  notice,
  pager,
  tile,
  tone,
  when,
} from "./widgets.js";

const CHARTED_RUNS = 60;
const POLICIES = `kind owner version timeout max_attempts retry_backoff on_crash max_instances overlap catch_up
  misfire_grace jitter on_change shards concurrency_group run_on repair_window suspend_after suspend_for
  delete_after`.split(/\s+/);

/** @param {string} id @param {Record<string, string>} parameters @returns {Page} */
export function jobPage(id, parameters) {
  const api = `jobs/id:${id}`;
  const path = `#/jobs/${id}`;
  /** @type {[Job, RunPage, RunPage, {changes: Change[]}, Gaps, {backfills: Backfill[]}, Why | Error]} */
  let loaded;
  /**
   * The shortest time between coming slots.
   * @type {number | undefined}
   */
  let period;

  /**
   * What is left of a job whose row was deleted.
   * @type {{name: string, history: RunPage} | undefined}
   */
  let remains;
  const getHistory = () => get("runs", { job_id: id, limit: 12, status: parameters.status, before: parameters.before });

  async function load() {
    try {
      await loadJob();
      remains = undefined;
    } catch (error) {
      const gone = error instanceof ApiError && error.kind === "not_found";
      const name = gone && (await get("runs", { job_id: id, limit: 1 })).runs[0]?.job_name;
      if (!name) throw error;
      remains = { name, history: await getHistory() };
      page.title = name;
    }
  }

  async function loadJob() {
    const before = loaded?.[0];
    loaded = await Promise.all([
      get(api),
      get("runs", { job_id: id, limit: CHARTED_RUNS }),
      getHistory(),
      get(`${api}/changes`, { limit: 10 }),
      get(`${api}/gaps`, { limit: 6 }),
      get(`${api}/backfills`),
      get(`${api}/why`, { at: parameters.at }).catch((error) => error),
    ]);
    page.title = loaded[0].name;
    if (loaded[0].version !== before?.version) period = await periodOf(loaded[0]);
  }

  /** @param {RunPage} history @returns {HTMLElement} */
  function historyCard({ runs, next }) {
    const filter = chips(path, parameters, "status", STATUS_FILTERS);
    return card("History", filter, runTable(runs, false), pager(path, parameters, "before", next));
  }

  function show() {
    if (remains) {
      return [
        h("div", { class: "heading" }, h("h1", {}, remains.name, badge("removed"))),
        notice("idle", "Its row was deleted from chime.cron_jobs, so it cannot be restored. Its runs remain."),
        historyCard(remains.history),
      ];
    }
    const [job, recent, history, { changes }, gaps, { backfills }, why] = loaded;
    const title = h("h1", {}, job.name, badge(condition(job)));
    const main = [
      whyCard(why, path, parameters.at),
      durations(recent.runs, period),
      historyCard(history),
      !job.deleted_at && job.state !== "manual" && gapsCard(job, gaps, backfills),
    ];
    return [
      h(
        "div",
        { class: "heading" },
        h("div", {}, title, h("p", { class: "muted" }, job.description)),
        h("div", { class: "actions" }, actions(job)),
      ),
      job.problem && notice(job.state === "invalid" ? "bad" : "warn", job.problem),
      tiles(job),
      h(
        "div",
        { class: "columns" },
        h("div", { class: "stack" }, main),
        h("div", { class: "stack" }, definition(job), changesCard(changes)),
      ),
    ];
  }

  const page = { title: "Job", load, show };
  return page;
}

/** @param {Job} job @returns {Promise<number | undefined>} */
async function periodOf({ cron_expr, every, timezone }) {
  /** @type {Preview | undefined} */
  const preview = await get("preview", { cron_expr, every, timezone }).catch(() => undefined);
  const times = preview?.slots.map((slot) => Date.parse(slot.at)) ?? [];
  return times.length > 1 ? Math.min(...times.slice(1).map((time, index) => time - times[index])) : undefined;
}

/** @param {Job} job @returns {Child} */
function actions({ id, enabled, deleted_at }) {
  const api = `jobs/id:${id}`;
  const post = (/** @type {string} */ verb, /** @type {string} */ told) => () =>
    send("POST", `${api}/${verb}`).then(() => told);
  if (deleted_at) return action("Restore", post("restore", "The job is restored."), "primary");
  return [
    action("Run now", post("run", "A run is queued."), "primary"),
    enabled
      ? action("Pause", post("pause", "The job is paused."))
      : action("Resume", post("resume", "The job is resumed.")),
    editLink("Edit", `#/jobs/${id}/edit`),
    action("Delete", () => send("DELETE", api).then(() => "The job is deleted. Restore brings it back."), "danger"),
  ];
}

/** @param {Job} job @returns {HTMLElement} */
function tiles({
  schedule,
  next_run_at,
  last_run_at,
  last_status,
  last_success_at,
  failures_in_a_row: failures,
  suspend_after,
}) {
  return h(
    "div",
    { class: "tiles" },
    tile("Next run", when(next_run_at), h("span", { title: schedule }, schedule)),
    tile("Last run", when(last_run_at), last_status?.replace("_", " ") ?? (last_run_at ? "running" : "none yet")),
    tile("Last success", when(last_success_at), last_success_at ? dateTime(last_success_at) : "none yet"),
    tile(
      "Failures in a row",
      count(failures),
      suspend_after ? `suspends after ${suspend_after}` : "since the last success",
      failures ? "bad" : "",
    ),
  );
}

/**
 * Our explanations mark commands with backticks.
 * @param {string} text @returns {Child}
 */
function withCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** @param {Why | Error} why @param {string} path @param {string} [at] @returns {HTMLElement} */
function whyCard(why, path, at) {
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const asked = String(new FormData(/** @type {HTMLFormElement} */ (event.target)).get("at")).trim();
    location.hash = asked ? `${path}?${new URLSearchParams({ at: asked })}` : path;
  };
  const label = "The time of a slot, in the job's zone";
  const input = h("input", {
    name: "at",
    value: at,
    placeholder: "Another slot, as in 02:30",
    "aria-label": label,
    title: label,
  });
  const ask = h("form", { class: "ask", onsubmit }, input, h("button", {}, "Explain"));
  if (why instanceof Error) return card("Why", ask, h("p", { class: "complaint" }, messageOf(why)));
  const causes =
    why.runs.length > 1 &&
    why.runs
      .slice(0, 10)
      .map((run) =>
        h(
          "p",
          { class: "why muted" },
          h("a", { href: `#/runs/${run.id}` }, `Run ${run.id}`),
          ` (${run.status}): ${run.because}`,
        ),
      );
  const fix = why.fix && h("p", { class: "why" }, h("strong", {}, "Fix: "), withCode(why.fix));
  return card("Why", ask, h("p", { class: "why" }, why.explanation), fix, causes);
}

/** @param {Run[]} runs The newest first. @param {number} [period] @returns {Child} */
function durations(runs, period) {
  const started = runs.filter((run) => run.started_at).reverse();
  if (!started.length) return null;
  const longest = Math.max(...started.map((run) => runTime(run) ?? 0));
  const bars = started.map((run) => ({
    title: `${moment(run.scheduled_for)} · ${run.status} · ${duration(runTime(run) ?? 0)}`,
    href: `#/runs/${run.id}`,
    parts: [{ value: runTime(run) ?? 0, tone: tone(run.status) }],
  }));
  // A period far above the runs would flatten them, and the words say enough.
  const limit = period && period < 5 * longest ? period : undefined;
  const unit = [60 * MINUTE, MINUTE].find((size) => Math.max(longest, limit ?? 0) >= size);
  const share = period && (longest < period / 100 ? "under 1" : count(Math.round((100 * longest) / period)));
  const aside = [
    `longest ${duration(longest)}`,
    period && `, ${share}% of its period of ${duration(period)}`,
    limit && legend([["dashed", "period"]]),
  ];
  const axis = [
    started.length === CHARTED_RUNS ? moment(started[0].scheduled_for) : "",
    moment(started[started.length - 1].scheduled_for),
  ];
  return card(
    "Duration",
    aside,
    barChart({ label: "How long the latest runs took", format: duration, axis, limit, unit }, bars, CHARTED_RUNS),
  );
}

/** @param {Job} job @returns {HTMLElement} */
function definition(job) {
  const options = JSON.stringify(job.task_data, null, 2);
  const columns = ["cron_expr", "every", "run_at", "timezone", "starts_at", "ends_at", ...POLICIES];
  const value = (/** @type {string} */ name) =>
    job[name] !== null && (name.endsWith("_at") ? when(String(job[name]), dateTime) : valueText(job[name]));
  return card(
    "Definition",
    KINDS[job.kind]?.[0],
    code(job.command),
    options !== "{}" && code(options),
    facts(columns.map((name) => [name, value(name)])),
  );
}

/** @param {Change[]} changes @returns {HTMLElement} */
function changesCard(changes) {
  const items = changes.map((change) => {
    const [before, after] = [change.old, change.new];
    const edits = change.columns.map((name) =>
      h(
        "p",
        {},
        `${name} `,
        h("del", { class: "bad" }, valueText(before?.[name])),
        " → ",
        h("ins", { class: "good" }, valueText(after?.[name])),
      ),
    );
    const what = h(
      "span",
      {},
      h("span", { class: "name" }, change.changed_by),
      change.operation === "insert" ? " added it" : " changed it",
    );
    return h("li", { "data-key": change.id }, h("header", {}, what, when(change.changed_at)), edits);
  });
  return card("Changes", null, items.length ? h("ol", { class: "changes" }, items) : empty("None on record"));
}
