// The shapes of the API's answers, as far as the dashboard reads them. For the type checker only.

type Child = Node | string | number | null | undefined | false | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>;

/** What a route shows. `show` runs again whenever the feed or an action brings news. */
interface Page {
  title: string;
  overview?: boolean;
  load?: () => Promise<void>;
  show: () => Child;
}

interface JobSummary {
  id: number;
  name: string;
  description: string | null;
  kind: string;
  command: string;
  enabled: boolean;
  owner: string;
  version: number;
  schedule: string;
  state: string;
  next_run_at: string | null;
  last_run_at: string | null;
  last_status: string | null;
  last_success_at: string | null;
  overdue: boolean;
  problem: string | null;
  failures_in_a_row: number;
}

interface Job extends JobSummary {
  [column: string]: unknown;
  task_data: object;
  deleted_at: string | null;
  schedule_set_at: string;
}

interface Run {
  id: number;
  job_id: number;
  job_name: string;
  job_version: number | null;
  scheduled_for: string;
  scheduled_through: string | null;
  slots: number;
  shard: number;
  attempt: number;
  origin: string;
  status: string;
  node: string | null;
  started_at: string | null;
  finished_at: string | null;
  output: string | null;
  error: string | null;
  args: unknown;
  transcript?: Transcript | null;
}

interface RunPage {
  runs: Run[];
  next: number | null;
}

interface Transcript {
  model: string;
  turns: number;
  input_tokens: number;
  output_tokens: number;
  entries: { role: string; tool?: string; text: string }[];
}

interface Edit {
  job_id: number;
  job_name: string;
  operation: string;
  changed_by: string;
  changed_at: string;
}

interface Change extends Edit {
  id: number;
  columns: string[];
  old: Record<string, unknown> | null;
  new: Record<string, unknown> | null;
}

interface LiveNode {
  name: string;
  applied_version: number | null;
  up_to_date: boolean;
  listening: boolean;
  draining: boolean;
  manual_only: boolean;
  running: number;
  labels: string[];
  version: string;
  started_at: string;
}

interface Status {
  now: string;
  database: string;
  environment: string | null;
  global_version: number;
  paused_by: string | null;
  nodes: LiveNode[];
  edits: Edit[];
}

interface Troubled {
  id: number;
  name: string;
  state: string;
  overdue: boolean;
  problem: string | null;
  failures_in_a_row: number;
  last_success_at: string | null;
  next_run_at: string | null;
  run_id: number | null;
  error: string | null;
}

interface Attention {
  scheduled: number;
  running: number;
  capped: boolean;
  failing: number;
  overdue: number;
  stuck: number;
  troubled: number;
  jobs: Troubled[];
  next: { id: number; name: string; schedule: string | null; next_run_at: string }[];
}

interface Mark {
  id: number;
  status: string;
  runs: number;
  from: number;
  to: number | null;
}
interface Lane {
  id: number;
  name: string;
  marks: Mark[];
  slots: number[];
}
interface Minute {
  at: string;
  runs: number;
  succeeded: number;
  failed: number;
  running: number;
  lateness: [number, number] | null;
}
interface Activity {
  minutes: Minute[];
  complete: boolean;
  missed: number;
  skipped: number;
  capped: boolean;
}
interface Forecast {
  from: string;
  slots: number[];
  complete: boolean;
}

interface Feed {
  status?: Status;
  attention?: Attention;
  timeline?: Lane[];
  activity?: Activity;
  forecast?: Forecast;
  /** Why the rest may be out of date. */
  trouble?: string;
}

interface Preview {
  schedule: string;
  timezone: string;
  slots: { at: string; local: string }[];
  warning: string | null;
}

interface Choices {
  handlers: string[];
  labels: string[];
  concurrency_groups: string[];
  task_options: { kind: string; key: string; json_types: string[]; meaning: string }[];
}

interface Why {
  slot: string | null;
  cause: string;
  explanation: string;
  fix: string | null;
  runs: (Run & { because: string })[];
}

interface Gap {
  scheduled_for: string;
  scheduled_through: string | null;
  slots: number;
  shard: number;
  status: string;
  in_progress: boolean;
  run_id: number;
  error: string | null;
}

interface Gaps {
  gaps: Gap[];
  pruned_through: string | null;
}

interface Backfill {
  id: number;
  since: string;
  until: string;
  state: string;
  total: number | null;
  succeeded: number;
  failed: number;
  in_progress: number;
  remaining: number | null;
  finished_at: string | null;
}

interface Field {
  name: string;
  label: string;
  help?: string;
  placeholder?: string;
  type?: "number" | "time" | "lines" | "json";
  options?: string[];
  suggestions?: string[];
}

interface Bar {
  title: string;
  href?: string;
  parts: { value: number; tone: string }[];
}

interface JSON {
  rawJSON?: (text: string) => object;
}
declare namespace Intl {
  function supportedValuesOf(key: string): string[];
}
