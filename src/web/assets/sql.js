// The statement that does what the editor's form does.

/** @param {unknown} value @returns {string} */
function literal(value) {
  if (value === null) return "NULL";
  if (typeof value === "number") return String(value);
  const text = typeof value === "string" ? value : JSON.stringify(value);
  // Dollar quotes keep SQL readable, and a backslash literal under any setting.
  if (!/['\\]/.test(text)) return `'${text}'`;
  let quote = "$$";
  for (let n = 1; (text + quote).indexOf(quote) < text.length; n++) quote = `$q${n}$`;
  return quote + text + quote;
}

/** @param {Record<string, unknown>} patch @param {Job} [job] Absent for a new one. @returns {string} */
export function statement(patch, job) {
  const entries = Object.entries(patch);
  if (!entries.length) return job ? "-- Nothing has changed yet." : "-- It appears as you type.";
  if (job) {
    const set = entries.map(([column, value]) => `${column} = ${literal(value)}`).join(",\n    ");
    return `UPDATE chime.cron_jobs\nSET ${set}\nWHERE id = ${job.id} AND version = ${job.version};`;
  }
  const values = entries.map(([, value]) => literal(value)).join(",\n  ");
  return `INSERT INTO chime.cron_jobs\n  (${Object.keys(patch).join(", ")})\nVALUES (\n  ${values}\n);`;
}
