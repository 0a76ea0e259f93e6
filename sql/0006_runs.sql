-- Where nodes keep their state: leases, each job's progress, and runs.

CREATE TABLE chime.settings (
    only_row    boolean PRIMARY KEY DEFAULT true CONSTRAINT settings_have_one_row CHECK (only_row),
    paused_at   timestamptz,
    paused_by   text,
    resumed_at  timestamptz,
    environment text
);
INSERT INTO chime.settings DEFAULT VALUES;
COMMENT ON TABLE chime.settings IS 'One row of settings for all nodes.';
COMMENT ON COLUMN chime.settings.paused_at IS 'The last chime.pause_all(). It holds while resumed_at is NULL.';
COMMENT ON COLUMN chime.settings.environment IS 'Only nodes started with this --environment fire jobs. See chime.adopt().';

CREATE TABLE chime.leases (
    node_id         bigint PRIMARY KEY,
    name            text NOT NULL,
    version         text NOT NULL,
    zone_data       text NOT NULL,
    environment     text,
    kinds           text[] NOT NULL,
    handlers        text[] NOT NULL,
    labels          text[] NOT NULL,
    manual_only     boolean NOT NULL,
    lease           interval NOT NULL,
    started_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    last_seen_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    applied_version bigint,
    listening       boolean NOT NULL DEFAULT false,
    draining        boolean NOT NULL DEFAULT false,
    running         integer NOT NULL DEFAULT 0,
    clock_skew      interval
) WITH (fillfactor = 20);
COMMENT ON TABLE chime.leases IS 'Private. Read chime.nodes.';

-- Kept apart from the user's row, and without a foreign key, so that an open edit never blocks a firing.
-- No index but the key, so that every firing is a heap-only update.
CREATE TABLE chime.progress (
    job_id            bigint PRIMARY KEY,
    -- Raised whenever the cursor or the definition behind it changes.
    revision          bigint NOT NULL DEFAULT 1,
    -- The definition that a node last saw. The fingerprint is NULL once the row is gone.
    fingerprint       bigint,
    schedule_key      bigint,
    seen_version      bigint,
    job_created_at    timestamptz,
    slots_since       timestamptz,
    -- The cursor: the latest slot that is accounted for, and the one after it.
    last_slot         timestamptz,
    next_run_at       timestamptz,
    -- A summary of the settled runs. A success is one of a whole slot, with all its shards.
    last_run_at       timestamptz,
    last_finished_at  timestamptz,
    last_success_at   timestamptz,
    last_success_slot timestamptz,
    last_failure_at   timestamptz,
    failures_in_a_row integer NOT NULL DEFAULT 0,
    transactional     boolean,
    last_status       text,
    schedule          text,
    problem           text
) WITH (fillfactor = 40);
COMMENT ON TABLE chime.progress IS 'Private. Read chime.job_status.';

CREATE TABLE chime.runs (
    id                bigint PRIMARY KEY,
    job_id            bigint NOT NULL,
    job_name          text NOT NULL,
    job_version       bigint,
    scheduled_for     timestamptz NOT NULL,
    shard             integer NOT NULL DEFAULT 0,
    attempt           integer NOT NULL DEFAULT 1,
    origin            text NOT NULL DEFAULT 'schedule',
    status            text NOT NULL,
    slots             bigint NOT NULL DEFAULT 1,
    scheduled_through timestamptz,
    node              text,
    started_at        timestamptz,
    finished_at       timestamptz,
    output            text,
    error             text,
    args              jsonb,
    series            bigint NOT NULL DEFAULT 0,
    owner             text
);
CREATE SEQUENCE chime.run_ids OWNED BY chime.runs.id;
ALTER TABLE chime.runs ALTER id SET DEFAULT nextval('chime.run_ids');
CREATE INDEX runs_by_slot ON chime.runs (job_id, scheduled_for);
CREATE INDEX runs_by_name ON chime.runs (job_name, id);
CREATE INDEX runs_by_start ON chime.runs (started_at);
CREATE INDEX runs_without_success ON chime.runs (status, id) WHERE status <> 'succeeded';
COMMENT ON TABLE chime.runs IS 'One row for each attempt at a slot, including slots that did not run.';
COMMENT ON COLUMN chime.runs.job_version IS 'The version of the job that ran.';
COMMENT ON COLUMN chime.runs.scheduled_for IS 'The slot, without jitter.';
COMMENT ON COLUMN chime.runs.attempt IS 'Counts from 1 for each slot and shard.';
COMMENT ON COLUMN chime.runs.origin IS 'schedule, manual, backfill or repair.';
COMMENT ON COLUMN chime.runs.status IS 'pending, running, succeeded, failed, timed_out, cancelled, lost, skipped or missed.';
COMMENT ON COLUMN chime.runs.slots IS 'How many slots a missed or skipped row stands for. Otherwise 1.';
COMMENT ON COLUMN chime.runs.scheduled_through IS 'The last of those slots, when there are several.';
COMMENT ON COLUMN chime.runs.output IS 'At most 64 KiB.';
COMMENT ON COLUMN chime.runs.error IS 'Why the run failed, or why the slot did not run. At most 64 KiB.';
COMMENT ON COLUMN chime.runs.args IS 'Arguments given to chime.run_now, in place of the job''s own.';
COMMENT ON COLUMN chime.runs.series IS '0 for the slot itself. A manual run or a rerun has a number of its own, and with it a new idempotency key.';
COMMENT ON COLUMN chime.runs.owner IS 'The job''s owner, who may see this run.';

-- Runs in progress, which chime.runs shows by inheritance. Starting and ending one touches only this small
-- table; nodes then settle ended runs in batches, which moves them to the parent and its larger indexes.
-- Nothing that an ending writes is indexed, so an ending is a heap-only update.
CREATE TABLE chime.active_runs (
    node_id    bigint,
    -- Known only to the node that started the run. Every ending must present it.
    token      bigint,
    -- Set while pending: when the run may start, or infinity while its slot waits for an instance.
    not_before timestamptz,
    expires_at timestamptz,
    -- The job's slots_since when the run was queued, which shows a later pause or schedule edit.
    slots_since timestamptz,
    failures   integer NOT NULL DEFAULT 0,
    crashes    integer NOT NULL DEFAULT 0,
    -- A scheduled slot of which nothing has started, so that misfire_grace and catch_up still apply.
    unstarted  boolean NOT NULL DEFAULT false,
    retried    boolean NOT NULL DEFAULT false,
    sharded    boolean NOT NULL DEFAULT false,
    running_in_group text,
    PRIMARY KEY (id)
) INHERITS (chime.runs)
WITH (fillfactor = 45, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE INDEX active_runs_by_job ON chime.active_runs (job_id);
CREATE INDEX active_runs_pending ON chime.active_runs (not_before) WHERE not_before IS NOT NULL;
CREATE INDEX active_runs_by_group ON chime.active_runs (running_in_group) WHERE running_in_group IS NOT NULL;
COMMENT ON TABLE chime.active_runs IS 'Private. Read chime.runs.';

-- Not a column of the run: updating a running row would fail a REPEATABLE READ job and block its ending.
CREATE TABLE chime.cancel_requests (
    run_id bigint PRIMARY KEY,
    reason text NOT NULL
);
COMMENT ON TABLE chime.cancel_requests IS 'Private. Running runs that their node should stop.';

-- Backends say whose work they do by holding a shared advisory lock, which pg_locks shows even through a
-- pooler. The first key names this database, so that installations on one server leave each other alone.
CREATE FUNCTION chime.tag_class(what text) RETURNS integer
LANGUAGE sql STABLE
RETURN hashtext('pgchime ' || what || ' ' || current_database());

CREATE FUNCTION chime.tag(id bigint) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN (id & 2147483647)::integer;

CREATE FUNCTION chime.tagged_backends(what text) RETURNS TABLE (tag integer, pid integer)
LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT l.objid::integer, l.pid FROM pg_locks l
    WHERE l.locktype = 'advisory' AND l.objsubid = 2 AND l.classid = (SELECT chime.tag_class(what))::oid
      AND l.pid <> pg_backend_pid();
END;

CREATE FUNCTION chime.end_backend(pid integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_terminate_backend(pid);
EXCEPTION WHEN insufficient_privilege THEN
    -- Another role's backend. The fence still keeps it from committing.
    NULL;
END $$;

CREATE FUNCTION chime.end_run_backends(run_ids bigint[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT chime.end_backend(b.pid) FROM chime.tagged_backends('run') b
    WHERE b.tag IN (SELECT chime.tag(id) FROM unnest(run_ids) id);
END;

-- Every transaction of a node that takes row locks begins here. True if the node may start runs.
CREATE FUNCTION chime.act_as(node bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN pg_catalog.pg_try_advisory_xact_lock_shared(chime.tag_class('node'), chime.tag(node)) IS NOT NULL AND EXISTS (
        SELECT FROM chime.leases l JOIN chime.settings s ON s.only_row
        WHERE l.node_id = node AND l.last_seen_at + l.lease > pg_catalog.clock_timestamp()
          AND (s.environment IS NULL OR s.environment = l.environment));
END $$;

CREATE FUNCTION chime.all_paused() RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM chime.settings WHERE only_row AND paused_at IS NOT NULL AND resumed_at IS NULL);

-- While a circuit breaker is open, the time from which a slot runs again as a probe.
CREATE FUNCTION chime.suspended_until(job chime.cron_jobs, progress chime.progress) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN progress.failures_in_a_row >= job.suspend_after THEN progress.last_failure_at + job.suspend_for END;

CREATE FUNCTION chime.can_run(kinds text[], handlers text[], labels text[], kind text, command text, run_on text)
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN kind = ANY (kinds) AND (kind <> 'handler' OR command = ANY (handlers)) AND (run_on IS NULL OR run_on = ANY (labels));
