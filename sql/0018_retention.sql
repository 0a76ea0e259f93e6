-- History keeps itself small. Nodes note which jobs have gained rows, and visit only those.

CREATE TABLE chime.retention (
    only_row          boolean PRIMARY KEY DEFAULT true CONSTRAINT retention_has_one_row CHECK (only_row),
    enabled           boolean NOT NULL DEFAULT true,
    keep_runs         integer NOT NULL DEFAULT 1000 CONSTRAINT keep_runs_is_1_to_100000 CHECK (keep_runs BETWEEN 1 AND 100000),
    keep_runs_for     interval NOT NULL DEFAULT '30 days',
    keep_failures     integer NOT NULL DEFAULT 2000 CONSTRAINT keep_failures_is_1_to_100000 CHECK (keep_failures BETWEEN 1 AND 100000),
    keep_failures_for interval NOT NULL DEFAULT '90 days',
    keep_changes      integer NOT NULL DEFAULT 100 CONSTRAINT keep_changes_is_1_to_100000 CHECK (keep_changes BETWEEN 1 AND 100000),
    keep_changes_for  interval NOT NULL DEFAULT '365 days',
    CONSTRAINT ages_are_1_second_to_100_years CHECK (
        least(keep_runs_for, keep_failures_for, keep_changes_for) >= '1 second'
        AND greatest(keep_runs_for, keep_failures_for, keep_changes_for) <= '100 years')
);
INSERT INTO chime.retention DEFAULT VALUES;
COMMENT ON TABLE chime.retention IS 'One row: how much history each job keeps. A row goes when it is beyond the count or the age.';
COMMENT ON COLUMN chime.retention.enabled IS 'False keeps all history for good.';
COMMENT ON COLUMN chime.retention.keep_runs IS 'Runs of slots in which nothing went wrong. A job''s last success is always kept.';
COMMENT ON COLUMN chime.retention.keep_runs_for IS 'The age limit of those runs, from their end.';
COMMENT ON COLUMN chime.retention.keep_failures IS 'Runs of slots in which any attempt did not succeed, counted apart from the others.';
COMMENT ON COLUMN chime.retention.keep_failures_for IS 'The age limit of those runs, of finished backfills and of chime.node_history.';
COMMENT ON COLUMN chime.retention.keep_changes IS 'Rows of chime.job_changes.';
COMMENT ON COLUMN chime.retention.keep_changes_for IS 'The age limit of those rows.';

CREATE TABLE chime.pruner (
    only_row    boolean PRIMARY KEY DEFAULT true CONSTRAINT pruner_has_one_row CHECK (only_row),
    -- Rows up to these ids have been counted in chime.prune_queue.
    run_id      bigint NOT NULL DEFAULT 0,
    change_id   bigint NOT NULL DEFAULT 0,
    -- A slow walk over all jobs finds those whose rows committed behind the ids. After a change of the
    -- settings it hurries, and has every job visited.
    job_id      bigint,
    revisiting  boolean NOT NULL DEFAULT false,
    settings    text,
    worked_at   timestamptz
);
COMMENT ON TABLE chime.pruner IS 'Private. How far pruning has come.';

CREATE TABLE chime.prune_queue (
    job_id      bigint PRIMARY KEY,
    -- The runs that the last visit kept.
    kept        bigint NOT NULL DEFAULT 0,
    -- How many runs and changes may be added before the next visit.
    run_room    bigint NOT NULL,
    change_room bigint NOT NULL,
    due_at      timestamptz NOT NULL
) WITH (fillfactor = 50);
CREATE INDEX prune_queue_by_due ON chime.prune_queue (due_at);
COMMENT ON TABLE chime.prune_queue IS 'Private. When each job''s history needs pruning next.';

CREATE TABLE chime.past_nodes (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name         text NOT NULL,
    kinds        text[] NOT NULL,
    handlers     text[] NOT NULL,
    labels       text[] NOT NULL,
    manual_only  boolean NOT NULL,
    started_at   timestamptz NOT NULL,
    last_seen_at timestamptz NOT NULL
);
CREATE INDEX past_nodes_by_end ON chime.past_nodes (last_seen_at);
COMMENT ON TABLE chime.past_nodes IS 'Private. Read chime.node_history.';

CREATE VIEW chime.node_history AS
SELECT name, kinds, handlers, labels, manual_only, started_at, last_seen_at, last_seen_at + lease > statement_timestamp() AS live
FROM chime.leases
UNION ALL
SELECT name, kinds, handlers, labels, manual_only, started_at, last_seen_at, false FROM chime.past_nodes;
COMMENT ON VIEW chime.node_history IS 'Live and past nodes, which shows whether any was alive at a missed slot.';

CREATE FUNCTION chime.remember_node() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO chime.past_nodes (name, kinds, handlers, labels, manual_only, started_at, last_seen_at)
    VALUES (OLD.name, OLD.kinds, OLD.handlers, OLD.labels, OLD.manual_only, OLD.started_at, OLD.last_seen_at);
    RETURN NULL;
END $$;
CREATE TRIGGER remember_node AFTER DELETE ON chime.leases FOR EACH ROW EXECUTE FUNCTION chime.remember_node();

-- Counts a page of new runs and changes against their jobs' room, and takes the walk a page on.
-- Returns whether there is more of either.
CREATE FUNCTION chime.queue_pruning(keep chime.retention) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    page_size constant integer := 10000;
    run_limit constant integer := least(keep.keep_runs, keep.keep_failures);
    first_visit constant timestamptz := now() + least(keep.keep_runs_for, keep.keep_failures_for, keep.keep_changes_for);
    state chime.pruner;
    most bigint;
    walked bigint[];
    walk_size integer;
BEGIN
    SELECT * INTO state FROM chime.pruner WHERE only_row;
    IF NOT FOUND THEN
        INSERT INTO chime.pruner (settings) VALUES (keep::text) RETURNING * INTO state;
    ELSIF state.settings IS DISTINCT FROM keep::text THEN
        state.job_id := NULL;
        state.revisiting := true;
    END IF;

    WITH runs AS (
        SELECT job_id, count(*) AS added, max(id) AS last_id, min(finished_at) AS oldest
        FROM (SELECT id, job_id, finished_at FROM chime.runs WHERE id > state.run_id ORDER BY id LIMIT page_size) r GROUP BY job_id
    ), changes AS (
        SELECT id AS job_id, count(*) AS added, max(change_id) AS last_id
        FROM (SELECT change_id, id FROM chime.job_log WHERE change_id > state.change_id ORDER BY change_id LIMIT page_size / 10) l GROUP BY id
    ), counted AS (
        INSERT INTO chime.prune_queue AS q (job_id, run_room, change_room, due_at)
        SELECT job_id, run_limit - sum(runs), keep.keep_changes - sum(changes),
               CASE WHEN sum(runs) > run_limit OR sum(changes) > keep.keep_changes THEN now()
                    ELSE least(first_visit, min(oldest) + least(keep.keep_runs_for, keep.keep_failures_for)) END
        FROM (SELECT job_id, added, 0, oldest FROM runs UNION ALL SELECT job_id, 0, added, NULL FROM changes) a (job_id, runs, changes, oldest)
        GROUP BY job_id
        ON CONFLICT (job_id) DO UPDATE
        SET run_room = q.run_room + excluded.run_room - run_limit, change_room = q.change_room + excluded.change_room - keep.keep_changes,
            due_at = least(q.due_at, CASE WHEN q.run_room + excluded.run_room < run_limit OR q.change_room + excluded.change_room < keep.keep_changes
                                          THEN now() ELSE excluded.due_at + (first_visit - now()) / 10 END)
    )
    SELECT coalesce((SELECT max(last_id) FROM runs), state.run_id), coalesce((SELECT max(last_id) FROM changes), state.change_id),
           greatest((SELECT sum(added) FROM runs), (SELECT sum(added) * 10 FROM changes), 0)
    INTO state.run_id, state.change_id, most;

    walk_size := CASE WHEN state.revisiting THEN 2000 ELSE 50 END;
    walked := ARRAY(
        (SELECT job_id FROM chime.progress WHERE job_id > coalesce(state.job_id, -9223372036854775807) ORDER BY job_id LIMIT walk_size)
        UNION (SELECT job_id FROM chime.prune_queue WHERE job_id > coalesce(state.job_id, -9223372036854775807) ORDER BY job_id LIMIT walk_size)
        ORDER BY 1 LIMIT walk_size);
    INSERT INTO chime.prune_queue (job_id, run_room, change_room, due_at)
    SELECT id, 0, 0, now() FROM unnest(walked) id
    WHERE state.revisiting OR NOT EXISTS (SELECT FROM chime.prune_queue q WHERE q.job_id = id OFFSET 0)
    ON CONFLICT (job_id) DO UPDATE SET due_at = excluded.due_at;
    state.job_id := walked[walk_size];
    state.revisiting := state.revisiting AND state.job_id IS NOT NULL;

    UPDATE chime.pruner SET (run_id, change_id, job_id, revisiting, settings, worked_at)
                          = (state.run_id, state.change_id, state.job_id, state.revisiting, keep::text, now())
    WHERE only_row;
    RETURN most >= page_size OR state.revisiting;
END $$;

-- Prunes a batch of one job's runs, whole slots at a time. `job_created_at` is NULL for a job that is gone, which
-- alone loses its last success. It reads what the last visit kept and a batch more, from the latest slot back.
CREATE FUNCTION chime.prune_runs(
    job bigint, job_created_at timestamptz, keep chime.retention, kept_before bigint,
    OUT kept bigint, OUT room bigint, OUT due_at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    batch_size constant integer := 2000;
    -- The rest of a backfill's range must stay as its first page saw it.
    spared tstzmultirange := (
        SELECT coalesce(range_agg(tstzrange(
                   least(b.resume_at, (SELECT min(s.scheduled_for) FROM chime.backfill_slots s WHERE s.backfill_id = b.id)), b.until)), '{}')
        FROM chime.backfill_requests b WHERE b.job_id = job AND b.finished_at IS NULL);
    before_creation tstzmultirange := tstzmultirange(tstzrange(NULL, job_created_at));
    doomed timestamptz[];
    stretches bigint[];
    unfinished boolean;
    unsettled bigint;
    forgotten tstzmultirange;
BEGIN
    WITH latest AS MATERIALIZED (
        SELECT r.id, r.scheduled_for, r.shard, r.slots, r.status, r.finished_at, r.tableoid = 'chime.runs'::regclass AS settled
        FROM chime.runs r WHERE r.job_id = job AND NOT spared @> r.scheduled_for
        ORDER BY r.scheduled_for DESC FETCH FIRST (kept_before + batch_size) ROWS WITH TIES
    ), last_successes AS (
        SELECT max(scheduled_for) AS slot FROM latest WHERE status = 'succeeded' GROUP BY shard
        UNION ALL (SELECT scheduled_for FROM latest WHERE status = 'succeeded' ORDER BY finished_at DESC LIMIT 1)
    ), slots AS (
        SELECT scheduled_for, count(*) AS runs, max(finished_at) AS ended_at, bool_and(status = 'succeeded') AS clean,
               bool_and(settled) AS settled
        FROM latest GROUP BY scheduled_for
    ), judged AS (
        SELECT s.scheduled_for, s.runs, s.clean, s.settled,
               s.settled AND (job_created_at IS NULL OR s.scheduled_for <> ALL (ARRAY(SELECT slot FROM last_successes))) AS prunable,
               sum(s.runs) OVER (PARTITION BY s.clean ORDER BY s.ended_at DESC, s.scheduled_for DESC) - s.runs
                   >= CASE WHEN s.clean THEN keep.keep_runs ELSE keep.keep_failures END AS surplus,
               s.ended_at + CASE WHEN s.clean THEN keep.keep_runs_for ELSE keep.keep_failures_for END AS expires_at
        FROM slots s
    ), sentenced AS (
        SELECT *, prunable AND (surplus OR expires_at <= now()) AS goes FROM judged
    ), batch AS (
        SELECT scheduled_for, sum(runs) OVER (ORDER BY scheduled_for) - runs < batch_size AS fits FROM sentenced WHERE goes
    )
    SELECT ARRAY(SELECT scheduled_for FROM batch WHERE fits),
           ARRAY(SELECT id FROM latest WHERE slots > 1),
           coalesce(sum(runs), 0) >= kept_before + batch_size OR EXISTS (SELECT FROM batch WHERE NOT fits),
           coalesce(sum(runs) FILTER (WHERE NOT goes), 0),
           greatest(0, least(keep.keep_runs - coalesce(sum(runs) FILTER (WHERE NOT goes AND clean), 0),
                             keep.keep_failures - coalesce(sum(runs) FILTER (WHERE NOT goes AND NOT clean), 0))),
           min(expires_at) FILTER (WHERE prunable AND NOT goes), sum(runs) FILTER (WHERE NOT settled)
    INTO doomed, stretches, unfinished, kept, room, due_at, unsettled FROM sentenced;

    -- Some slack, or a job at its limit would be read in full for every run that it adds.
    room := room + CASE WHEN kept >= 100 THEN kept / 4 ELSE 0 END;
    -- Runs in progress have been counted already, so their ending will not bring another visit about.
    IF unsettled IS NOT NULL THEN
        room := room - unsettled;
        due_at := least(due_at, now() + least(keep.keep_runs_for, keep.keep_failures_for));
    END IF;
    due_at := CASE WHEN unfinished THEN now()
                   WHEN room < 0 OR spared <> '{}' THEN now() + make_interval(secs => 1 + kept / 100)
                   ELSE due_at + least(keep.keep_runs_for, keep.keep_failures_for) / 10 END;
    IF doomed = '{}' THEN
        RETURN;
    END IF;
    IF unfinished THEN
        stretches := stretches || ARRAY(SELECT u.id FROM chime.unrun_between(job, doomed[1], doomed[1]) u WHERE u.slots > 1);
    END IF;

    WITH gone AS (
        DELETE FROM ONLY chime.runs r WHERE r.job_id = job AND r.scheduled_for = ANY (doomed)
        RETURNING r.id, r.scheduled_for, r.scheduled_through, r.shard, r.series, r.origin, r.status
    ), noted AS (
        INSERT INTO chime.pruned_in_stretches AS p
        SELECT job, s.id, g.shard, count(DISTINCT g.scheduled_for), tstzrange(min(g.scheduled_for), max(g.scheduled_for), '[]')
        FROM ONLY chime.runs s
        JOIN gone g ON g.scheduled_for BETWEEN s.scheduled_for AND s.scheduled_through
                   AND chime.stands_in(g.origin, g.scheduled_for, s.scheduled_for) AND (g.series = 0 OR g.status = 'succeeded')
        WHERE s.id = ANY (stretches) AND s.scheduled_for <> ALL (doomed) GROUP BY s.id, g.shard
        ON CONFLICT (job_id, run_id, shard) DO UPDATE SET slots = p.slots + excluded.slots, span = range_merge(p.span, excluded.span)
    ), cleared AS (
        DELETE FROM chime.pruned_in_stretches p
        WHERE p.job_id = job AND p.run_id = ANY (ARRAY(SELECT id FROM gone WHERE scheduled_through IS NOT NULL))
    )
    SELECT range_agg(tstzrange(scheduled_for, coalesce(scheduled_through, scheduled_for), '[]'))
    INTO forgotten FROM gone;

    -- Slots from before the job existed have a range of their own, so that one old backfill does not rule out all others.
    forgotten := forgotten + coalesce((SELECT p.slots FROM chime.pruned_slots p WHERE p.job_id = job), '{}');
    INSERT INTO chime.pruned_slots
    VALUES (job, tstzmultirange(range_merge(forgotten * before_creation), range_merge(forgotten - before_creation)))
    ON CONFLICT (job_id) DO UPDATE SET slots = excluded.slots;
END $$;

-- Prunes a batch of one job's changes, oldest first, since each row holds what the one before it became.
CREATE FUNCTION chime.prune_changes(job bigint, keep chime.retention, OUT room bigint, OUT due_at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    batch_size constant integer := 2000;
    first_kept bigint;
    pruned bigint;
BEGIN
    SELECT coalesce(min(l.change_id) FILTER (WHERE l.young), max(l.change_id) + 1),
           keep.keep_changes - count(*) FILTER (WHERE l.young), min(l.changed_at) FILTER (WHERE l.young) + keep.keep_changes_for * 1.1
    INTO first_kept, room, due_at
    FROM (SELECT change_id, changed_at, changed_at > now() - keep.keep_changes_for AS young FROM chime.job_log
          WHERE id = ANY (ARRAY[job]) ORDER BY id DESC, change_id DESC LIMIT keep.keep_changes) l;
    -- Until a node has seen the job's last edit, it needs the log to tell which slots were still owed.
    IF EXISTS (SELECT FROM chime.removed_jobs r WHERE r.job_id = job)
       OR EXISTS (SELECT FROM chime.cron_jobs j LEFT JOIN chime.progress p ON p.job_id = j.id
                  WHERE j.id = job AND p.slots_since IS DISTINCT FROM j.slots_since) THEN
        due_at := now() + interval '1 second';
        RETURN;
    END IF;
    DELETE FROM chime.job_log WHERE change_id = ANY (ARRAY(
        SELECT change_id FROM chime.job_log WHERE id = ANY (ARRAY[job]) AND change_id < first_kept ORDER BY id, change_id LIMIT batch_size));
    GET DIAGNOSTICS pruned = ROW_COUNT;
    IF pruned = batch_size THEN
        due_at := now();
    END IF;
END $$;

-- Drops what nodes keep about a job that is gone, once its history is too. Returns whether it did.
CREATE FUNCTION chime.forget_job(job bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM chime.runs WHERE job_id = job) OR EXISTS (SELECT FROM chime.job_log WHERE id = job)
       OR EXISTS (SELECT FROM chime.removed_jobs WHERE job_id = job) THEN
        RETURN false;
    END IF;
    DELETE FROM chime.progress
    WHERE job_id = (SELECT job_id FROM chime.progress WHERE job_id = job AND fingerprint IS NULL FOR UPDATE SKIP LOCKED);
    IF EXISTS (SELECT FROM chime.progress WHERE job_id = job) THEN
        RETURN false;
    END IF;
    DELETE FROM chime.pruned_slots WHERE job_id = job;
    DELETE FROM chime.pruned_in_stretches WHERE job_id = job;
    DELETE FROM chime.repair_sweeps WHERE job_id = job;
    DELETE FROM chime.prune_queue WHERE job_id = job;
    RETURN true;
END $$;

-- One short round of pruning. Returns whether more is due.
CREATE FUNCTION chime.prune(node bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    -- Each job costs a place in the server's lock table.
    most_jobs constant integer := 100;
    keep chime.retention;
    more boolean;
    deadline timestamptz;
    job record;
    runs record;
    changes record;
    visited integer := 0;
BEGIN
    IF NOT chime.act_as(node) OR NOT pg_try_advisory_xact_lock(chime.tag_class('pruner'), 0) THEN
        RETURN false;
    END IF;
    SELECT * INTO keep FROM chime.retention WHERE only_row;
    IF NOT FOUND THEN
        INSERT INTO chime.retention DEFAULT VALUES ON CONFLICT DO NOTHING;
    END IF;
    IF keep.enabled IS NOT TRUE THEN
        RETURN false;
    END IF;
    more := chime.queue_pruning(keep);

    deadline := clock_timestamp() + interval '100 ms';
    FOR job IN
        SELECT q.job_id AS id, q.kept, (SELECT j.created_at FROM chime.cron_jobs j WHERE j.id = q.job_id)
        FROM chime.prune_queue q WHERE q.due_at <= now() ORDER BY q.due_at LIMIT most_jobs
    LOOP
        EXIT WHEN clock_timestamp() > deadline;
        IF NOT chime.try_lock_extra_runs(job.id) THEN
            UPDATE chime.prune_queue SET due_at = now() + interval '1 second' WHERE job_id = job.id;
            CONTINUE;
        END IF;
        visited := visited + 1;
        runs := chime.prune_runs(job.id, job.created_at, keep, job.kept);
        changes := chime.prune_changes(job.id, keep);
        CONTINUE WHEN CASE WHEN job.created_at IS NULL THEN chime.forget_job(job.id) ELSE false END;
        UPDATE chime.prune_queue
        SET kept = runs.kept, run_room = runs.room, change_room = changes.room,
            due_at = least(runs.due_at, changes.due_at, now() + interval '30 days')
        WHERE job_id = job.id;
    END LOOP;

    DELETE FROM chime.backfill_requests WHERE id = ANY (ARRAY(
        SELECT id FROM chime.backfill_requests WHERE finished_at < now() - keep.keep_failures_for LIMIT 1000));
    DELETE FROM chime.past_nodes WHERE id = ANY (ARRAY(
        SELECT id FROM chime.past_nodes WHERE last_seen_at < now() - keep.keep_failures_for LIMIT 1000));
    RETURN more OR visited > 0 AND EXISTS (SELECT FROM chime.prune_queue WHERE due_at <= now());
END $$;

-- A one-shot cannot have finished before its slot, so this index finds the few that may be due.
CREATE INDEX cron_jobs_to_delete ON chime.cron_jobs (((run_at AT TIME ZONE 'UTC') + delete_after)) WHERE delete_after IS NOT NULL;

-- Applies delete_after to a batch of finished one-shots. Returns whether there may be more.
CREATE FUNCTION chime.delete_finished_jobs(node bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    batch_size constant integer := 200;
    finished bigint[];
BEGIN
    IF NOT chime.act_as(node) THEN
        RETURN false;
    END IF;
    finished := ARRAY(
        SELECT j.id FROM chime.cron_jobs j
        WHERE j.delete_after IS NOT NULL AND (j.run_at AT TIME ZONE 'UTC') + j.delete_after <= now() AT TIME ZONE 'UTC'
          AND EXISTS (SELECT FROM chime.progress p
                      WHERE p.job_id = j.id AND p.seen_version = j.version AND p.last_slot = j.run_at AND p.next_run_at IS NULL
                        AND p.last_finished_at + j.delete_after <= now()
                        -- One that may still be repaired has not finished.
                        AND ((j.run_at + j.repair_window > now()) IS NOT TRUE
                             OR p.last_status = 'succeeded' AND NOT chime.lacks_a_shard(j.id)) OFFSET 0)
          AND NOT EXISTS (SELECT FROM chime.active_runs a WHERE a.job_id = j.id OFFSET 0)
          AND NOT EXISTS (SELECT FROM chime.backfill_requests b WHERE b.job_id = j.id AND b.finished_at IS NULL OFFSET 0)
        LIMIT batch_size FOR UPDATE SKIP LOCKED);
    IF finished = '{}' THEN
        RETURN false;
    END IF;
    IF NOT pg_try_advisory_xact_lock(chime.tag_class('pruner'), 0) THEN
        RETURN true;
    END IF;
    DELETE FROM chime.cron_jobs WHERE id = ANY (finished);
    DELETE FROM ONLY chime.runs WHERE job_id = ANY (finished);
    DELETE FROM chime.job_log WHERE id = ANY (finished);
    -- The progress row goes at a visit, once a node has seen that the job is gone.
    INSERT INTO chime.prune_queue (job_id, run_room, change_room, due_at) SELECT unnest(finished), 0, 0, now()
    ON CONFLICT (job_id) DO UPDATE SET due_at = excluded.due_at;
    RETURN cardinality(finished) = batch_size;
END $$;

CALL chime.hold_to_indexes('prune', 'delete_finished_jobs');

CREATE POLICY readers ON chime.prune_queue FOR SELECT USING ((SELECT chime.reads_all(current_user)));
CREATE POLICY readers ON chime.retention FOR SELECT USING (true);
CREATE POLICY readers ON chime.past_nodes FOR SELECT USING (true);
