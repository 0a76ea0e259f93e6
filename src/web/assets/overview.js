// The page for the wall: what is wrong, what is running and what is coming.

import { send } from "./api.js";
import { barChart, legend, lineChart } from "./charts.js";
import { h } from "./dom.js";
import { feed } from "./feed.js";
import { clock, count, duration, MINUTE, plural, relative, shortCount } from "./format.js";
import { timeline } from "./timeline.js";
import { action, badge, card, code, condition, editLink, empty, jobLink, tile, when } from "./widgets.js";

const HOUR = 60;
const FIRST_JOB = "INSERT INTO chime.cron_jobs (name, every, command)\nVALUES ('hello', '10 seconds', 'SELECT 1');";

/** @returns {Page} */
export function overviewPage() {
  return { title: "Overview", overview: true, show };
}

/** @returns {Child} */
function show() {
  const { status, attention, timeline: lanes, activity, forecast } = feed;
  if (!status || !attention) return h("div", { class: "empty", "data-key": "loading" }, "Loading…");
  const key = legend([
    ["good", "succeeded"],
    ["bad", "failed"],
    ["busy", "running"],
    ["warn", "missed"],
    ["coming", "coming"],
  ]);
  const nothing = empty(
    "Nothing is scheduled",
    h("p", {}, "Commit a row from any SQL client, and it appears here."),
    code(FIRST_JOB),
    editLink("New job", "#/jobs/new", "primary"),
  );
  const charts = h(
    "div",
    { class: "charts" },
    activity && [throughput(activity), lateness(activity)],
    forecast && coming(forecast),
  );
  const main = [
    attention.jobs.length > 0 && needsAttention(attention),
    card("Timeline", key, lanes && (lanes.length ? timeline(lanes) : nothing)),
    charts,
  ];
  return [
    h("h1", { class: "unseen" }, "Overview"),
    tiles(status, attention, activity),
    h(
      "div",
      { class: "columns wall" },
      h("div", { class: "stack" }, main),
      h("div", { class: "stack" }, nodes(status), upNext(attention), edits(status)),
    ),
  ];
}

/** @param {Status} status @param {Attention} attention @param {Activity} [activity] @returns {HTMLElement} */
function tiles(status, { troubled, failing, overdue, stuck, capped, scheduled, running }, activity) {
  const minutes = activity?.minutes ?? [];
  const sum = (/** @type {"runs" | "failed"} */ field) => minutes.reduce((total, minute) => total + minute[field], 0);
  const latest = minutes.filter((minute) => minute.lateness).pop();
  const [more, reading, atLeast] = [capped, !activity?.complete, activity?.capped].map((partial) =>
    partial ? "+" : "",
  );
  const troubles = Object.entries({ failing, overdue, "cannot run": stuck })
    .filter(([, jobs]) => jobs)
    .map(([words, jobs]) => `${count(jobs)} ${words}`);
  const halted = status.nodes.length === 0 ? "No node" : status.paused_by && "Paused";
  return h(
    "div",
    { class: "tiles" },
    troubled
      ? tile("Need attention", count(troubled) + more, troubles.join(" · "), "bad")
      : tile(
          "Health",
          halted || "All well",
          halted ? "nothing fires" : "nothing failing or overdue",
          halted ? "warn" : "good",
        ),
    tile("Scheduled jobs", count(scheduled), `${count(running)} running now`),
    tile("Runs, last hour", activity ? count(sum("runs")) + reading : "–", `${count(sum("failed"))} failed`),
    tile(
      "Missed, last hour",
      activity ? count(activity.missed) + atLeast : "–",
      `${count(activity?.skipped ?? 0)} skipped`,
      activity?.missed ? "warn" : "",
    ),
    tile(
      "Lateness, median",
      latest?.lateness ? duration(latest.lateness[0]) : "–",
      latest?.lateness ? `p99 ${duration(latest.lateness[1])} at ${clock(latest.at)}` : "no scheduled run yet",
    ),
  );
}

/** @param {Attention} attention @returns {HTMLElement} */
function needsAttention({ jobs, troubled, capped }) {
  const rows = jobs.map((job) => {
    const streak = job.failures_in_a_row > 0 && `${count(job.failures_in_a_row)} in a row`;
    const due = job.overdue && job.next_run_at && `due ${relative(job.next_run_at)}`;
    const text =
      (job.overdue || job.state === "invalid" ? job.problem : null) ??
      job.error ??
      job.problem ??
      "A slot or a run is waiting to start.";
    const href = text === job.error ? `#/runs/${job.run_id}` : `#/jobs/${job.id}`;
    const cells = [
      badge(condition(job)),
      jobLink(job.id, job.name),
      h("a", { href, class: "reason", title: text }, text),
    ];
    return h("li", { "data-key": job.id }, cells, h("span", { class: "muted" }, due || streak));
  });
  const rest = troubled > jobs.length && `and ${count(troubled - jobs.length)}${capped ? "+" : ""} more · `;
  return card(
    "Needs attention",
    [rest, h("a", { href: "#/jobs?state=failing" }, "Failing jobs")],
    h("ul", { class: "attention" }, rows),
  );
}

/** @param {number} last The time of the last minute. @returns {string[]} */
function hourAxis(last) {
  return [HOUR - 1, HOUR / 2, 0].map((back) => clock(last - back * MINUTE));
}

/** @param {Activity} activity @returns {string[]} */
function pastAxis({ minutes }) {
  return hourAxis(Date.parse(minutes[minutes.length - 1].at));
}

/** @param {Activity} activity @returns {HTMLElement} */
function throughput(activity) {
  const bars = activity.minutes.map(({ at, runs, succeeded, failed, running }) => ({
    title: `${clock(at)} · ${plural(runs, "run")}, ${count(failed)} failed`,
    parts: [
      { value: succeeded, tone: "good" },
      { value: failed, tone: "bad" },
      { value: running, tone: "busy" },
      { value: runs - succeeded - failed - running, tone: "idle" },
    ],
  }));
  const frame = { label: "Runs started in each minute of the last hour", format: shortCount, axis: pastAxis(activity) };
  return card("Throughput", "runs a minute", barChart(frame, bars, HOUR));
}

/** @param {Activity} activity @returns {HTMLElement} */
function lateness(activity) {
  const points = activity.minutes.map(({ at, lateness: values }) => ({
    title: `${clock(at)} · ${values ? `median ${duration(values[0])}, p99 ${duration(values[1])}` : "no scheduled run"}`,
    values,
  }));
  const frame = {
    label: "How late runs started in each minute of the last hour",
    format: duration,
    axis: pastAxis(activity),
  };
  return card(
    "Lateness",
    legend([
      ["accent", "median"],
      ["coming", "p99"],
    ]),
    lineChart(frame, points, ["accent", "coming"], HOUR),
  );
}

/** @param {Forecast} forecast @returns {HTMLElement} */
function coming({ from, slots, complete }) {
  const at = (/** @type {number} */ index) => Date.parse(from) + index * MINUTE;
  const [fewest, most] = [Math.min(...slots), Math.max(...slots)];
  const bars = slots.map((value, index) => ({
    title: `${clock(at(index))} · ${plural(value, "slot")}`,
    parts: [{ value, tone: value === most && most > fewest ? "accent" : "coming" }],
  }));
  const busiest =
    most > 0
      ? `busiest ${clock(at(slots.indexOf(most)))}, ${complete ? "" : "over "}${plural(most, "slot")}`
      : "no slots";
  const frame = { label: "Slots in each minute of the next hour", format: shortCount, axis: hourAxis(at(HOUR - 1)) };
  return card("Next hour", busiest, barChart(frame, bars, HOUR));
}

/** @param {string | number} key @param {Child} title @param {Child} note @param {Child} end @returns {HTMLElement} */
function row(key, title, note, end) {
  return h("li", { "data-key": key }, h("div", {}, title, h("small", {}, note)), end);
}

/** @param {Status} status @returns {HTMLElement} */
function nodes({ nodes: live, global_version, paused_by }) {
  const rows = live.map((node) => {
    const state = node.draining ? "draining" : !node.up_to_date ? "behind" : node.listening ? "live" : "polling";
    const notes = [
      `version ${node.applied_version ?? "–"} of ${global_version}`,
      `${count(node.running)} running`,
      node.manual_only && "manual only",
      ...node.labels,
    ];
    const title = `pgchime ${node.version}, started ${relative(node.started_at)}`;
    return row(
      node.name + node.started_at,
      h("span", { class: "name", title }, node.name),
      notes.filter(Boolean).join(" · "),
      badge(state),
    );
  });
  const pauseAll = async () => {
    if (!confirm("Pause all jobs? Their slots are recorded as skipped until you resume.")) return undefined;
    await send("POST", "pause-all");
    return "All jobs are paused.";
  };
  const list = rows.length ? h("ul", { class: "rows" }, rows) : empty("No node is live");
  return card("Nodes", !paused_by && action("Pause all", pauseAll, "quiet small"), list);
}

/** @param {Attention} attention @returns {HTMLElement} */
function upNext({ next }) {
  const rows = next
    .slice(0, 5)
    .map((job) => row(job.id, jobLink(job.id, job.name), job.schedule, when(job.next_run_at)));
  return card("Up next", null, rows.length ? h("ul", { class: "rows" }, rows) : empty("No slot is coming"));
}

/** @param {Status} status @returns {HTMLElement} */
function edits({ edits: latest }) {
  /** @type {Record<string, string>} */
  const verbs = { insert: "added", update: "changed" };
  const rows = latest
    .slice(0, 3)
    .map((edit) =>
      row(
        `${edit.job_id} ${edit.changed_at}`,
        jobLink(edit.job_id, edit.job_name),
        `${verbs[edit.operation] ?? "removed"} by ${edit.changed_by}`,
        when(edit.changed_at),
      ),
    );
  return card("Latest edits", null, rows.length ? h("ul", { class: "rows" }, rows) : empty("No edits yet"));
}
