// A job's slots with no success, and the backfills that run them again.

import { messageOf, send, session } from "./api.js";
import { h } from "./dom.js";
import { count, dateTime, moment, plural, viewerZone } from "./format.js";
import { action, badge, card, toast, when } from "./widgets.js";

/** @param {Job} job @param {object} range @returns {Promise<string>} */
async function backfill(job, range) {
  await send("POST", `jobs/id:${job.id}/backfills`, range);
  return "The backfill is queued.";
}

/** @param {Job} job @param {Gap} gap @returns {HTMLElement} */
function gapRow(job, { scheduled_for, scheduled_through, slots, shard, status, in_progress, run_id, error }) {
  // A backfill's range leaves out its end.
  const until = new Date(Date.parse(scheduled_through ?? scheduled_for) + 1).toISOString();
  const stretch = scheduled_through && [" to ", when(scheduled_through, moment), `, ${plural(slots, "slot")}`];
  const title = h(
    "a",
    { href: `#/runs/${run_id}` },
    when(scheduled_for, moment),
    stretch,
    job.shards !== 1 && `, shard ${shard}`,
  );
  const run = async () =>
    slots === 1 || confirm(`Run ${plural(slots, "slot")} of ${job.name}?`)
      ? backfill(job, { since: scheduled_for, until, shard })
      : undefined;
  const end = in_progress ? h("span", { class: "muted" }, "in progress") : action("Backfill", run, "small");
  return h(
    "li",
    { "data-key": `${run_id} ${shard}` },
    h("div", {}, title, " ", badge(status), h("small", { title: error }, error)),
    end,
  );
}

/** @param {Backfill} request @returns {HTMLElement} */
function backfillRow({ id, since, until, state, total, succeeded, failed, in_progress, remaining, finished_at }) {
  const left = in_progress + (remaining ?? 0);
  const leftOut = (total ?? 0) - succeeded - failed - left;
  const counts = [
    `${count(succeeded)} succeeded`,
    failed && `${count(failed)} failed`,
    left && `${count(left)} to go`,
    leftOut && `${count(leftOut)} left out`,
  ];
  const note =
    total === null
      ? "waiting for a node"
      : total === 0
        ? "the present schedule has no slot in this range"
        : counts.filter(Boolean).join(" · ");
  const cancel = action(
    "Cancel",
    () => send("POST", `backfills/${id}/cancel`).then(() => "The backfill is cancelled."),
    "small",
  );
  const end = moment(until) !== moment(since) && [" to ", when(until, moment)];
  const title = ["Backfill of ", when(since, moment), end, " ", badge(state)];
  return h("li", { "data-key": `backfill ${id}` }, h("div", {}, title, h("small", {}, note)), !finished_at && cancel);
}

/** @param {Job} job @returns {HTMLElement} */
function rangeForm(job) {
  const onsubmit = async (/** @type {Event} */ event) => {
    event.preventDefault();
    const form = /** @type {HTMLFormElement} */ (event.target);
    const range = Object.fromEntries(
      [...new FormData(form)].map(([name, text]) => [name, text ? new Date(String(text)).toISOString() : null]),
    );
    try {
      toast(await backfill(job, range));
      form.reset();
      dispatchEvent(new Event("acted"));
    } catch (error) {
      toast(messageOf(error), "bad");
    }
  };
  const time = (/** @type {string} */ name, /** @type {string} */ label) =>
    h("label", {}, label, h("input", { name, type: "datetime-local", step: 1, required: name === "since" }));
  return h(
    "form",
    { class: "inline", "data-key": "range", onsubmit },
    time("since", `Since (${viewerZone})`),
    time("until", "Until, or blank for now"),
    h("button", {}, "Backfill range"),
  );
}

/** @param {Job} job @param {Gaps} gaps @param {Backfill[]} backfills @returns {HTMLElement} */
export function gapsCard(job, { gaps, pruned_through }, backfills) {
  const aside = [
    gaps.length ? "the latest slots with no success" : "none",
    pruned_through && ` · pruned through ${dateTime(pruned_through)}`,
  ];
  const rows = h(
    "ul",
    { class: "rows" },
    backfills.map(backfillRow),
    gaps.map((gap) => gapRow(job, gap)),
  );
  return card("Gaps", aside, rows, !session.read_only && rangeForm(job));
}
