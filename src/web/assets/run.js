// One run: its output, its error and, for an agent, its transcript.

import { get, send } from "./api.js";
import { h } from "./dom.js";
import { count, dateTime, duration, plural, runTime } from "./format.js";
import { action, badge, card, code, empty, facts, jobLink, tone, when } from "./widgets.js";

/** @param {Transcript} transcript @returns {HTMLElement} */
function transcriptCard({ model, turns, input_tokens, output_tokens, entries }) {
  const spent = `${model} · ${plural(turns, "turn")} · ${count(input_tokens)} tokens in, ${count(output_tokens)} out`;
  const items = entries.map(({ role, tool, text }) =>
    h(
      "li",
      {},
      h("span", { class: "muted" }, role, tool && h("code", {}, tool)),
      tool ? code(text, role === "error" ? "bad" : "") : h("p", {}, text),
    ),
  );
  return card("Transcript", spent, h("ol", { class: "transcript" }, items));
}

/** @param {Run} run @returns {Child} */
function actions({ id, status, finished_at, slots }) {
  const cancel = async () =>
    (await send("POST", `runs/${id}/cancel`)).cancelled ? "The run is being stopped." : "The run had ended.";
  const retry = async () => {
    location.hash = `#/runs/${(await send("POST", `runs/${id}/retry`)).id}`;
    return "The next attempt is queued.";
  };
  return finished_at
    ? status !== "succeeded" && slots === 1 && action("Retry", retry, "primary")
    : action("Cancel", cancel, "danger");
}

/** @param {Run} run @returns {HTMLElement} */
function details(run) {
  const took = runTime(run);
  const isFirstStart = run.origin === "schedule" && run.attempt === 1;
  return facts([
    ["Job", jobLink(run.job_id, run.job_name)],
    ["Job version", run.job_version],
    ["Slot", when(run.scheduled_for, dateTime)],
    ["Through", run.scheduled_through && [when(run.scheduled_through, dateTime), ` (${plural(run.slots, "slot")})`]],
    ["Started", run.started_at && when(run.started_at, dateTime)],
    [
      "After its slot",
      isFirstStart && run.started_at && duration(Date.parse(run.started_at) - Date.parse(run.scheduled_for)),
    ],
    ["Took", took !== null && duration(took)],
    ["Origin", run.origin],
    ["Attempt", run.attempt],
    ["Shard", run.shard],
    ["Node", run.node],
  ]);
}

/** @param {string} id @returns {Page} */
export function runPage(id) {
  /** @type {Run} */
  let run;
  function show() {
    const silent = empty(run.finished_at ? "No output" : "Output appears when the run ends");
    const failed = tone(run.status) === "bad";
    const cause = failed ? "Error" : run.started_at ? "Why it stopped" : "Why it did not run";
    const main = [
      run.error && card(cause, null, code(run.error, failed ? "bad" : "")),
      (run.output || !run.error) && card("Output", null, run.output ? code(run.output) : silent),
      run.transcript && transcriptCard(run.transcript),
      run.args !== null && card("Arguments", null, code(JSON.stringify(run.args, null, 2))),
    ];
    const title = h(
      "h1",
      {},
      jobLink(run.job_id, run.job_name),
      h("span", { class: "muted" }, `run ${id}`),
      badge(run.status),
    );
    return [
      h("div", { class: "heading" }, title, h("div", { class: "actions" }, actions(run))),
      h(
        "div",
        { class: "columns" },
        h("div", { class: "stack" }, main),
        h("div", { class: "stack" }, card("Details", null, details(run))),
      ),
    ];
  }
  return {
    title: `Run ${id}`,
    async load() {
      run = await get(`runs/${id}`);
    },
    show,
  };
}
