-- What users read: each job's state, and what a SQL job is told about its run.

CREATE VIEW chime.job_status WITH (security_invoker) AS
SELECT j.id, j.name,
       CASE WHEN known.schedule AND p.schedule IS NOT NULL THEN p.schedule
            WHEN j.cron_expr IS NOT NULL THEN j.cron_expr || coalesce(' (' || j.timezone || ')', '')
            ELSE coalesce('every ' || j.every::text, 'once at ' || j.run_at::text, 'on demand') END AS schedule,
       CASE WHEN known.definition AND p.problem IS NOT NULL THEN 'invalid'
            WHEN a.running THEN 'running'
            WHEN NOT j.enabled THEN 'paused'
            WHEN j.cron_expr IS NULL AND j.every IS NULL AND j.run_at IS NULL THEN 'manual'
            WHEN p.failures_in_a_row >= j.suspend_after AND p.next_run_at IS NOT NULL THEN 'suspended'
            WHEN NOT known.schedule OR p.next_run_at IS NOT NULL OR a.pending THEN 'scheduled'
            WHEN latest.status <> 'succeeded' OR j.shards > 1 AND chime.lacks_a_shard(j.id) THEN 'failed'
            ELSE 'done' END AS state,
       CASE WHEN known.schedule THEN p.next_run_at END AS next_run_at,
       greatest(p.last_run_at, a.started_at) AS last_run_at,
       latest.status AS last_status,
       greatest(p.last_success_at, CASE WHEN j.shards = 1 THEN a.success_at END) AS last_success_at,
       coalesce(least(CASE WHEN NOT known.definition THEN j.updated_at END, a.waiting_since,
                      CASE WHEN known.schedule AND p.next_run_at IS NOT NULL THEN greatest(p.next_run_at + j.jitter, j.slots_since) END)
                < (SELECT statement_timestamp() - coalesce(max(lease), '10 seconds') FROM chime.nodes), false) AS overdue,
       CASE WHEN known.definition AND p.problem IS NOT NULL THEN p.problem
            WHEN NOT known.schedule THEN
                CASE WHEN (SELECT count(*) = 0 FROM chime.nodes) THEN 'no node has seen this schedule, because none is running: start one with `pgchime run`'
                     ELSE 'no node has seen this schedule yet' END
            WHEN NOT j.enabled OR (p.next_run_at IS NULL AND a.job_id IS NULL AND num_nonnulls(j.cron_expr, j.every, j.run_at) > 0) THEN NULL
            WHEN (SELECT count(*) = 0 FROM chime.nodes) THEN 'no node is running: start one with `pgchime run`'
            WHEN (j.kind NOT IN ('sql', 'http') OR j.run_on IS NOT NULL) AND NOT EXISTS (
                     SELECT FROM chime.nodes n WHERE chime.can_run(n.kinds, n.handlers, n.labels, j.kind, j.command, j.run_on)) THEN
                'no live node ' || concat_ws(' and ',
                    CASE j.kind WHEN 'handler' THEN format('has the handler "%s"', j.command)
                                WHEN 'shell' THEN 'was started with --allow-shell'
                                WHEN 'agent' THEN 'has a model: set --model (PGCHIME_MODEL), with --model-key (PGCHIME_MODEL_KEY) for OpenAI or Anthropic, '
                                                  'or --model-url (PGCHIME_MODEL_URL) for another server' END,
                    'has the label "' || j.run_on || '"')
            WHEN (SELECT chime.all_paused()) THEN 'all jobs are paused: chime.resume_all() ends that'
            WHEN p.failures_in_a_row >= j.suspend_after THEN
                format('suspended after %s failures in a row; the first slot from %s runs as a probe',
                       p.failures_in_a_row, p.last_failure_at + j.suspend_for)
       END AS problem,
       CASE WHEN known.definition THEN p.transactional END AS transactional,
       j.kind, j.enabled, j.owner, coalesce(p.failures_in_a_row, 0) AS failures_in_a_row
FROM chime.cron_jobs j
LEFT JOIN chime.progress p ON p.job_id = j.id
LEFT JOIN (
    -- Runs in progress, and ended ones that are not in the summary yet.
    SELECT job_id, bool_or(status = 'running') AS running, bool_or(status = 'pending') AS pending,
           min(not_before) FILTER (WHERE not_before < 'infinity') AS waiting_since,
           max(started_at) AS started_at, max(finished_at) AS finished_at,
           max(finished_at) FILTER (WHERE status = 'succeeded') AS success_at,
           (array_agg(status ORDER BY finished_at DESC, id DESC) FILTER (WHERE finished_at IS NOT NULL))[1] AS status
    FROM chime.active_runs GROUP BY job_id) a ON a.job_id = j.id
CROSS JOIN LATERAL (SELECT coalesce(p.seen_version = j.version AND p.slots_since = j.slots_since, false) AS definition,
                           coalesce(p.slots_since = j.slots_since, false) AS schedule) known
CROSS JOIN LATERAL (SELECT CASE WHEN a.finished_at >= coalesce(p.last_finished_at, '-infinity') THEN a.status
                                ELSE p.last_status END AS status) latest
WHERE j.deleted_at IS NULL;
COMMENT ON VIEW chime.job_status IS 'One row for each job that is not deleted: its schedule in words, its state and what is wrong with it.';

-- Outside a run, each of these is NULL. In another database, read current_setting('chime.run') as JSON.
CREATE FUNCTION chime.run_context() RETURNS jsonb LANGUAGE sql STABLE
RETURN nullif(current_setting('chime.run', true), '')::jsonb;
CREATE FUNCTION chime.job_name() RETURNS text LANGUAGE sql STABLE RETURN chime.run_context() ->> 'job_name';
CREATE FUNCTION chime.run_id() RETURNS bigint LANGUAGE sql STABLE RETURN (chime.run_context() -> 'run_id')::bigint;
CREATE FUNCTION chime.scheduled_for() RETURNS timestamptz LANGUAGE sql STABLE
RETURN (chime.run_context() ->> 'scheduled_for')::timestamptz;
CREATE FUNCTION chime.last_success_slot() RETURNS timestamptz LANGUAGE sql STABLE
RETURN (chime.run_context() ->> 'last_success_slot')::timestamptz;
CREATE FUNCTION chime.attempt() RETURNS integer LANGUAGE sql STABLE RETURN (chime.run_context() -> 'attempt')::integer;
CREATE FUNCTION chime.shard() RETURNS integer LANGUAGE sql STABLE RETURN (chime.run_context() -> 'shard')::integer;
CREATE FUNCTION chime.shards() RETURNS integer LANGUAGE sql STABLE RETURN (chime.run_context() -> 'shards')::integer;
CREATE FUNCTION chime.args() RETURNS jsonb LANGUAGE sql STABLE RETURN chime.run_context() -> 'args';
CREATE FUNCTION chime.idempotency_key() RETURNS text LANGUAGE sql STABLE RETURN chime.run_context() ->> 'idempotency_key';
