-- How nodes read jobs and move their cursors. The decisions in between are made in src/job.

-- Slots that hold one of a job's instances: begun or free to begin, with a shard that is not final.
CREATE FUNCTION chime.held_instances(job bigint)
RETURNS TABLE (scheduled_for timestamptz, series bigint, unstarted boolean, first_run bigint)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT a.scheduled_for, a.series, bool_and(a.unstarted), min(a.id) FROM chime.active_runs a
    WHERE a.job_id = job AND a.status IN ('pending', 'running') AND a.not_before IS DISTINCT FROM 'infinity'
    GROUP BY a.scheduled_for, a.series;
END;

-- One row for each id, even of a job that is gone. `with_runs` adds what the overlap policies need.
CREATE FUNCTION chime.read_jobs(ids bigint[], with_runs boolean)
RETURNS TABLE (
    id bigint, fingerprint bigint, version bigint, deleted boolean, enabled boolean, broken_rule text,
    cron_expr text, every interval, run_at timestamptz, timezone text, starts_at timestamptz, ends_at timestamptz,
    schedule_set_at timestamptz, slots_since timestamptz,
    kind text, command text, options text, plain boolean,
    max_instances integer, overlap text, catch_up text, misfire_grace interval, jitter interval, on_change text,
    shards integer, in_group boolean, run_on text,
    revision bigint, seen boolean, edited_silently boolean, replaced boolean, last_slot timestamptz, next_run_at timestamptz,
    suspended_from timestamptz, suspended_until timestamptz, begun_slots bigint, waiting_slots bigint, retired jsonb,
    paused_at timestamptz, resumed_at timestamptz, read_at timestamptz)
LANGUAGE plpgsql STABLE SET timezone = 'UTC' AS $$
#variable_conflict use_column
DECLARE
    settings chime.settings := (SELECT s FROM chime.settings s WHERE s.only_row);
    stamp timestamptz := statement_timestamp();
BEGIN
    RETURN QUERY
    SELECT i.id, j.fingerprint, j.version, j.id IS NULL OR j.deleted_at IS NOT NULL, j.enabled,
           CASE WHEN p.fingerprint IS DISTINCT FROM j.fingerprint THEN j.broken_rule ELSE p.problem END,
           j.cron_expr, j.every, j.run_at, j.timezone, j.starts_at, j.ends_at, j.schedule_set_at, j.slots_since,
           j.kind, CASE WHEN j.kind IN ('sql', 'handler') THEN j.command END,
           CASE WHEN j.kind = 'sql' AND j.task_data <> '{}' AND jsonb_typeof(j.task_data) = 'object'
                THEN nullif(j.task_data - 'args', '{}')::text END,
           j.timeout IS NULL AND j.on_crash = 'retry' AND (j.owner = current_user OR j.owner = ANY ((SELECT chime.admins())::text[])),
           j.max_instances, j.overlap, j.catch_up, j.misfire_grace, j.jitter, j.on_change,
           j.shards, j.concurrency_group IS NOT NULL, j.run_on,
           p.revision,
           CASE WHEN j.id IS NULL THEN p.revision IS NOT NULL AND p.fingerprint IS NULL
                                       AND NOT EXISTS (SELECT FROM chime.removed_jobs r WHERE r.job_id = i.id OFFSET 0)
                ELSE p.fingerprint IS NOT DISTINCT FROM j.fingerprint END,
           coalesce(j.edited_silently, false),
           coalesce(p.job_created_at <> j.created_at, false), p.last_slot, p.next_run_at,
           p.last_failure_at, CASE WHEN p.failures_in_a_row >= j.suspend_after THEN p.last_failure_at + j.suspend_for END,
           CASE WHEN with_runs THEN (SELECT count(*) FROM chime.held_instances(i.id) h WHERE NOT h.unstarted) END,
           CASE WHEN with_runs THEN (SELECT count(DISTINCT a.scheduled_for) FROM chime.active_runs a
                                     WHERE a.job_id = i.id AND a.status = 'pending' AND a.unstarted) END,
           -- Schedules that were replaced since a node last looked, if they can still owe a slot.
           CASE WHEN (p.slots_since IS DISTINCT FROM j.slots_since OR j.id IS NULL)
                     AND (j.version > 1 OR j.id IS NULL OR p.revision IS NOT NULL)
                     AND (j.version = p.seen_version + 1 AND j.created_at = p.job_created_at
                          AND coalesce(p.next_run_at > j.updated_at, true)) IS NOT TRUE THEN (
               SELECT jsonb_agg(jsonb_build_object(
                          'cron_expr', l.cron_expr, 'every', date_part('epoch', l.every), 'run_at', l.run_at,
                          'timezone', l.timezone, 'starts_at', l.starts_at,
                          'ends_at', CASE WHEN l.ends_at <= l.changed_at THEN l.ends_at END,
                          'set_at', l.schedule_set_at, 'since', l.slots_since, 'until', l.changed_at,
                          'name', l.name, 'owner', l.owner) ORDER BY l.change_id)
               FROM chime.job_log l
               WHERE l.id = i.id AND l.ended_slots AND l.enabled AND l.deleted_at IS NULL
                 AND l.changed_at > coalesce(p.slots_since, '-infinity')
                 AND (l.slots_since IS DISTINCT FROM p.slots_since OR p.next_run_at <= l.changed_at)) END,
           settings.paused_at, settings.resumed_at, stamp
    FROM unnest(ids) i (id)
    LEFT JOIN LATERAL (SELECT p.* FROM chime.progress p WHERE p.job_id = i.id OFFSET 0) p ON true
    LEFT JOIN LATERAL (
        SELECT j.*, chime.fingerprint(j.id, j.version, j.xmin) AS fingerprint,
               CASE WHEN j.slots_since = p.slots_since AND p.fingerprint IS DISTINCT FROM chime.fingerprint(j.id, j.version, j.xmin)
                    THEN p.schedule_key IS DISTINCT FROM chime.schedule_key(j) END AS edited_silently,
               CASE WHEN p.fingerprint IS DISTINCT FROM chime.fingerprint(j.id, j.version, j.xmin)
                    THEN array_to_string(chime.broken_rule(j), '. ') END AS broken_rule
        FROM chime.cron_jobs j WHERE j.id = i.id OFFSET 0) j ON true;
END $$;

-- The next page of every id that a node must look at: jobs, and what is left of deleted ones.
CREATE FUNCTION chime.job_ids_after(after bigint, page_size integer) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        (SELECT id FROM chime.cron_jobs WHERE id > after ORDER BY id LIMIT page_size)
        UNION (SELECT job_id FROM chime.progress WHERE job_id > after AND fingerprint IS NOT NULL ORDER BY job_id LIMIT page_size)
        UNION (SELECT DISTINCT job_id FROM chime.removed_jobs WHERE job_id > after ORDER BY job_id LIMIT page_size)
        ORDER BY 1 LIMIT page_size);
END $$;

-- Why a pending run must not start any more, or NULL. `job` is all NULL when the row is gone.
CREATE FUNCTION chime.abandon_reason(run chime.active_runs, job chime.cron_jobs) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN job.id IS NULL OR job.deleted_at IS NOT NULL THEN 'the job was deleted before this run started'
    WHEN NOT job.enabled AND (run.unstarted OR run.slots_since <> job.slots_since
                              AND (run.attempt > 1 OR run.origin IN ('schedule', 'repair')))
        THEN 'the job was paused before this run started'
    WHEN run.unstarted AND run.slots_since <> job.slots_since AND run.scheduled_for IS DISTINCT FROM job.run_at
        THEN 'the schedule was changed before this slot started'
    WHEN run.unstarted AND run.expires_at < statement_timestamp() THEN 'could not start within misfire_grace'
END;

-- Ends pending runs without starting them. One that another transaction has locked is left for later.
CREATE FUNCTION chime.drop_pending(run_ids bigint[], reasons text[], as_status text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE chime.active_runs a
    SET status = coalesce(as_status, CASE WHEN a.origin = 'schedule' AND a.attempt = 1 THEN 'missed' ELSE 'cancelled' END),
        error = r.reason, finished_at = clock_timestamp(), not_before = NULL, unstarted = false
    FROM unnest(run_ids, reasons) r (id, reason),
         LATERAL (SELECT ctid AS tid FROM chime.active_runs WHERE id = r.id AND status = 'pending' FOR UPDATE SKIP LOCKED) locked
    WHERE a.ctid = locked.tid;
END $$;

CREATE FUNCTION chime.abandon_runs(job_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM chime.drop_pending(array_agg(r.id), array_agg(r.reason))
    FROM unnest(job_ids) i (job_id),
         LATERAL (SELECT a.id, chime.abandon_reason(a, j) AS reason
                  FROM chime.active_runs a LEFT JOIN chime.cron_jobs j ON j.id = i.job_id
                  WHERE a.job_id = i.job_id AND a.status = 'pending' OFFSET 0) r
    WHERE r.reason IS NOT NULL HAVING count(*) > 0;
END $$;

CREATE FUNCTION chime.cancel_runs(run_ids bigint[], reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM chime.drop_pending(run_ids, array_fill(reason, ARRAY[cardinality(run_ids)]), 'cancelled');
    -- This also covers a pending run that is being started at this moment.
    INSERT INTO chime.cancel_requests
    SELECT a.id, cancel_runs.reason FROM chime.active_runs a WHERE a.id = ANY (run_ids) AND a.status IN ('pending', 'running')
    ON CONFLICT DO NOTHING;
    PERFORM pg_notify('chime', 'cancel');
END $$;

-- Stores what a node decided about each job, unless the job or its cursor changed since the node read them.
-- `slot_plans` is a list of {job_id, unrun, queue, supersede, replace} for the jobs that had slots due.
-- Returns the jobs whose plan was stored.
CREATE FUNCTION chime.record_plans(
    node bigint, job_ids bigint[], fingerprints bigint[], revisions bigint[], last_slots timestamptz[],
    next_slots timestamptz[], schedules text[], transactional boolean[], problems text[], slot_plans jsonb)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    stored bigint[];
    queued boolean;
BEGIN
    IF NOT chime.act_as(node) THEN
        RETURN '{}';
    END IF;
    WITH plan AS MATERIALIZED (
        SELECT c.*, j.version, j.created_at, j.slots_since, j.schedule_key
        FROM unnest(job_ids, fingerprints, revisions, last_slots, next_slots, schedules, transactional, problems)
             c (job_id, fingerprint, revision, last_slot, next_slot, schedule, transactional, problem)
        LEFT JOIN LATERAL (SELECT j.version, j.created_at, j.slots_since, chime.schedule_key(j),
                                  chime.fingerprint(j.id, j.version, j.xmin)
                           FROM chime.cron_jobs j WHERE j.id = c.job_id OFFSET 0) j ON true
        WHERE j.fingerprint IS NOT DISTINCT FROM c.fingerprint
    ), updated AS (
        UPDATE chime.progress p
        SET revision = p.revision + 1, fingerprint = c.fingerprint, schedule_key = c.schedule_key, seen_version = c.version,
            job_created_at = coalesce(c.created_at, p.job_created_at), slots_since = coalesce(c.slots_since, p.slots_since),
            last_slot = c.last_slot, next_run_at = c.next_slot,
            schedule = c.schedule, transactional = c.transactional, problem = c.problem,
            -- A new row under an old id does not inherit the summary.
            last_run_at = CASE WHEN c.created_at <> p.job_created_at THEN NULL ELSE p.last_run_at END,
            last_finished_at = CASE WHEN c.created_at <> p.job_created_at THEN NULL ELSE p.last_finished_at END,
            last_success_at = CASE WHEN c.created_at <> p.job_created_at THEN NULL ELSE p.last_success_at END,
            last_success_slot = CASE WHEN c.created_at <> p.job_created_at THEN NULL ELSE p.last_success_slot END,
            last_status = CASE WHEN c.created_at <> p.job_created_at THEN NULL ELSE p.last_status END,
            failures_in_a_row = CASE WHEN c.created_at <> p.job_created_at THEN 0 ELSE p.failures_in_a_row END
        FROM plan c, LATERAL (SELECT ctid AS tid FROM chime.progress WHERE job_id = c.job_id AND revision = c.revision
                              FOR UPDATE SKIP LOCKED) locked
        WHERE c.revision IS NOT NULL AND p.ctid = locked.tid
        RETURNING p.job_id
    ), inserted AS (
        INSERT INTO chime.progress AS p (job_id, fingerprint, schedule_key, seen_version, job_created_at, slots_since,
                                         last_slot, next_run_at, schedule, transactional, problem)
        SELECT c.job_id, c.fingerprint, c.schedule_key, c.version, c.created_at, coalesce(c.slots_since, clock_timestamp()),
               c.last_slot, c.next_slot, c.schedule, c.transactional, c.problem
        FROM plan c WHERE c.revision IS NULL ORDER BY c.job_id
        ON CONFLICT DO NOTHING RETURNING p.job_id
    )
    SELECT ARRAY(SELECT job_id FROM updated UNION ALL SELECT job_id FROM inserted),
           EXISTS (SELECT FROM chime.active_runs WHERE not_before IS NOT NULL)
    INTO stored, queued;

    IF array_position(fingerprints, NULL) IS NOT NULL THEN
        DELETE FROM chime.removed_jobs WHERE job_id = ANY (stored);
    END IF;
    IF queued THEN
        PERFORM chime.abandon_runs(stored);
    END IF;
    IF slot_plans <> '[]' THEN
        PERFORM chime.record_slots(stored, slot_plans);
    END IF;
    RETURN stored;
END $$;

CREATE FUNCTION chime.record_slots(job_ids bigint[], slot_plans jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    plan record;
    job chime.cron_jobs;
    waiting bigint[];
BEGIN
    FOR plan IN
        SELECT * FROM jsonb_to_recordset(slot_plans)
                      p (job_id bigint, name text, owner text, unrun jsonb, queue jsonb, supersede boolean, replace boolean)
        WHERE p.job_id = ANY (job_ids)
    LOOP
        SELECT * INTO job FROM chime.cron_jobs j WHERE j.id = plan.job_id;
        IF plan.supersede THEN
            waiting := ARRAY(SELECT a.id FROM chime.active_runs a WHERE a.job_id = plan.job_id AND a.status = 'pending' AND a.unstarted);
            PERFORM chime.drop_pending(waiting, array_fill('a later slot came due while this one waited (catch_up = latest)'::text,
                                                           ARRAY[cardinality(waiting)]));
        END IF;
        IF plan.replace THEN
            PERFORM chime.cancel_runs(array_agg(a.id), 'replaced by a later slot (overlap = replace)')
            FROM (SELECT * FROM chime.held_instances(plan.job_id) h WHERE NOT h.unstarted ORDER BY h.first_run LIMIT 1) oldest
            JOIN chime.active_runs a ON a.job_id = plan.job_id AND a.scheduled_for = oldest.scheduled_for AND a.series = oldest.series
            HAVING count(*) > 0;
        END IF;
        IF plan.unrun <> '[]' THEN
            INSERT INTO chime.active_runs (job_id, job_name, job_version, owner, scheduled_for, scheduled_through, slots,
                                           status, error, finished_at)
            SELECT plan.job_id, coalesce(job.name, plan.name), job.version, coalesce(job.owner, plan.owner), u.first,
                   nullif(u.last, u.first), u.count, u.status, u.reason, clock_timestamp()
            FROM jsonb_to_recordset(plan.unrun) u (first timestamptz, last timestamptz, count bigint, status text, reason text);
        END IF;
        IF plan.queue <> '[]' AND job.id IS NOT NULL THEN
            INSERT INTO chime.active_runs (job_id, job_name, job_version, owner, scheduled_for, shard, status,
                                           not_before, expires_at, slots_since, unstarted)
            SELECT job.id, job.name, job.version, job.owner, q.slot, shard, 'pending', 'infinity', q.expires_at,
                   (SELECT p.slots_since FROM chime.progress p WHERE p.job_id = job.id), true
            FROM jsonb_to_recordset(plan.queue) q (slot timestamptz, expires_at timestamptz), generate_series(0, job.shards - 1) shard
            ORDER BY q.slot, shard;
            PERFORM pg_notify('chime', 'runs');
        END IF;
    END LOOP;
END $$;
