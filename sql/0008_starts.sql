-- How runs start. Rows that another transaction has locked are skipped, never awaited: a start that waited
-- could succeed after a pause had committed.

CREATE TYPE chime.started_run AS (
    id bigint, token bigint, job_id bigint, job_name text, job_version bigint, fingerprint bigint, job_created_at timestamptz,
    scheduled_for timestamptz, shard integer, shards integer, attempt integer, series bigint, last_success_slot timestamptz,
    started_at timestamptz, kind text, command text, options text, args jsonb, timezone text, timeout interval,
    cancel_on_change boolean,
    -- The job's owner, unless that is an admin.
    tenant text
);

-- Starts each job's next slot, if the row, the cursor and the clock are as the node expects and no policy
-- has anything to decide. The node takes the jobs that are left out through chime.record_plans.
CREATE FUNCTION chime.start_slots(
    node bigint, node_name text, job_ids bigint[], fingerprints bigint[], slots timestamptz[], dues timestamptz[],
    next_slots timestamptz[], tokens bigint[], last_due timestamptz)
RETURNS SETOF chime.started_run LANGUAGE plpgsql AS $$
DECLARE
    stamp timestamptz := '-infinity';
BEGIN
    IF NOT chime.act_as(node) THEN
        RETURN;
    END IF;
    -- An idle node asks a millisecond early. A first pass that can start nothing then warms this backend's
    -- caches, and the second waits out the rest.
    FOR pass IN CASE WHEN last_due > clock_timestamp() + interval '0.3 ms' THEN 1 ELSE 2 END .. 2 LOOP
        WHILE pass = 2 LOOP
            stamp := clock_timestamp();
            EXIT WHEN (last_due BETWEEN stamp AND stamp + interval '2 ms') IS NOT TRUE;
        END LOOP;

        RETURN QUERY
        WITH advanced AS (
            UPDATE chime.progress p SET revision = p.revision + 1, last_slot = c.slot, next_run_at = c.next_slot
            FROM unnest(job_ids, fingerprints, slots, dues, next_slots, tokens) c (job_id, fingerprint, slot, due, next_slot, token),
                 LATERAL (SELECT j.name, j.version, j.owner, j.created_at, j.slots_since, j.kind, j.command, j.task_data, j.timezone,
                                 j.timeout, j.on_change, j.misfire_grace, j.suspend_after, j.suspend_for, j.run_at
                          FROM chime.cron_jobs j
                          WHERE j.id = c.job_id AND chime.fingerprint(j.id, j.version, j.xmin) = c.fingerprint AND c.due <= stamp
                            AND (c.next_slot IS NULL OR c.next_slot > stamp OR j.catch_up = 'all')
                            AND (j.misfire_grace IS NULL OR c.due + j.misfire_grace >= stamp)
                          OFFSET 0) j,
                 LATERAL (SELECT bool_or(a.status IN ('pending', 'running')) AS busy,
                                 max(a.scheduled_for) FILTER (WHERE a.status = 'succeeded') AS last_success_slot
                          FROM chime.active_runs a WHERE a.job_id = c.job_id) active,
                 -- A row that was updated after this statement's snapshot has a ctid that the update cannot see. So
                 -- whatever took an instance under this lock is either counted above, or leaves the job out.
                 LATERAL (SELECT ctid AS tid FROM chime.progress
                          WHERE job_id = c.job_id AND fingerprint = c.fingerprint AND next_run_at = c.slot AND active.busy IS NOT TRUE
                            AND (failures_in_a_row >= j.suspend_after AND c.slot < last_failure_at + j.suspend_for) IS NOT TRUE
                          FOR UPDATE SKIP LOCKED) locked
            WHERE p.ctid = locked.tid
              AND c.slot >= (SELECT CASE WHEN s.paused_at IS NULL THEN '-infinity' ELSE coalesce(s.resumed_at, 'infinity') END
                             FROM chime.settings s WHERE s.only_row)
            RETURNING nextval('chime.run_ids') AS id, c.*, j.*, greatest(p.last_success_slot, active.last_success_slot) AS last_success_slot
        ), started AS (
            INSERT INTO chime.active_runs (id, job_id, job_name, job_version, owner, scheduled_for, status, node, started_at,
                                           node_id, token, expires_at, slots_since)
            SELECT a.id, a.job_id, a.name, a.version, a.owner, a.slot, 'running', node_name, stamp,
                   start_slots.node, a.token, a.due + a.misfire_grace, a.slots_since
            FROM advanced a
        )
        SELECT a.id, a.token, a.job_id, a.name, a.version, a.fingerprint, a.created_at, a.slot, 0, 1, 1, 0::bigint,
               CASE WHEN a.last_success_slot >= a.slot THEN chime.success_before(a.job_id, a.slot, 0) ELSE a.last_success_slot END,
               stamp, a.kind, a.command, CASE WHEN a.task_data <> '{}' THEN nullif(a.task_data - 'args', '{}')::text END,
               a.task_data -> 'args', a.timezone, a.timeout, a.on_change = 'cancel',
               CASE WHEN a.owner <> current_user AND a.owner <> ALL ((SELECT chime.admins())::text[]) THEN a.owner END
        FROM advanced a;
    END LOOP;
END $$;

CREATE FUNCTION chime.success_before(job bigint, slot timestamptz, of_shard integer) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT r.scheduled_for FROM chime.runs r
            WHERE r.job_id = job AND r.scheduled_for < slot AND r.shard = of_shard AND r.status = 'succeeded'
            ORDER BY r.scheduled_for DESC LIMIT 1);
END $$;

-- Gives free instances to the slots that have waited longest. Scheduled and manual runs go before
-- backfills and repairs, so that a long backfill cannot starve the schedule.
CREATE FUNCTION chime.grant_instances() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    paused boolean := chime.all_paused();
    locked bigint[];
BEGIN
    -- Lock, then count. The update changes nothing, but makes a concurrent chime.start_slots leave the job out.
    WITH touched AS (
        UPDATE chime.progress p SET revision = p.revision
        FROM (SELECT DISTINCT a.job_id FROM chime.active_runs a
              WHERE a.not_before = 'infinity' AND (a.origin = 'manual' OR NOT paused)) waiting,
             LATERAL (SELECT ctid AS tid FROM chime.progress
                      WHERE job_id = waiting.job_id
                        AND (SELECT count(*) FROM chime.held_instances(waiting.job_id))
                            < (SELECT j.max_instances FROM chime.cron_jobs j WHERE j.id = waiting.job_id)
                      FOR UPDATE SKIP LOCKED) held
        WHERE p.ctid = held.tid RETURNING p.job_id)
    SELECT array_agg(job_id) INTO locked FROM touched;
    IF locked IS NULL THEN
        RETURN;
    END IF;

    UPDATE chime.active_runs a SET not_before = statement_timestamp()
    FROM unnest(locked) i (job_id),
         LATERAL (SELECT j.max_instances - (SELECT count(*) FROM chime.held_instances(i.job_id)) AS free
                  FROM chime.cron_jobs j WHERE j.id = i.job_id OFFSET 0) room,
         LATERAL (SELECT w.id, dense_rank() OVER (ORDER BY w.origin IN ('backfill', 'repair'), w.scheduled_for, w.series) AS place
                  FROM (SELECT * FROM chime.active_runs WHERE job_id = i.job_id OFFSET 0) w
                  WHERE w.not_before = 'infinity' AND (w.origin = 'manual' OR NOT paused)) queue,
         LATERAL (SELECT ctid AS tid FROM chime.active_runs WHERE id = queue.id AND queue.place <= room.free AND status = 'pending'
                  FOR UPDATE SKIP LOCKED) held
    WHERE a.ctid = held.tid;
END $$;

CREATE FUNCTION chime.group_room(group_name text) RETURNS bigint
LANGUAGE sql STABLE
RETURN coalesce((SELECT g.max_running FROM chime.concurrency_groups g WHERE g.name = group_name), 1)
       - (SELECT count(*) FROM chime.active_runs a WHERE a.running_in_group = group_name AND a.status = 'running');

-- The pending runs that this node could start now, oldest first, and when the next one comes due.
CREATE FUNCTION chime.offer_runs(
    node bigint, per_kind integer,
    OUT run_ids bigint[], OUT job_ids bigint[], OUT kinds text[], OUT scheduled boolean[], OUT next_at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    me chime.leases;
    paused boolean := chime.all_paused();
    stamp timestamptz;
    doomed bigint[];
BEGIN
    IF NOT chime.act_as(node) THEN
        RETURN;
    END IF;
    SELECT * INTO me FROM chime.leases WHERE node_id = node;
    PERFORM chime.abandon_runs(ARRAY(
        SELECT DISTINCT a.job_id FROM chime.active_runs a
        WHERE a.not_before IS NOT NULL AND a.unstarted AND a.expires_at < statement_timestamp()));
    PERFORM chime.grant_instances();
    stamp := clock_timestamp();

    WITH due AS MATERIALIZED (
        SELECT a.id, a.job_id, a.origin, a.not_before, j.*
        FROM chime.active_runs a
        LEFT JOIN LATERAL (SELECT j.kind, j.concurrency_group, chime.abandon_reason(a, j) IS NULL AS wanted,
                                  chime.can_run(me.kinds, me.handlers, me.labels, j.kind, j.command, j.run_on) AS mine
                           FROM chime.cron_jobs j WHERE j.id = a.job_id OFFSET 0) j ON true
        WHERE a.not_before <= stamp
    ), ranked AS (
        SELECT d.*, row_number() OVER (PARTITION BY d.kind, d.concurrency_group ORDER BY d.not_before, d.id) AS place
        FROM due d
        WHERE d.wanted AND d.mine AND (d.origin = 'manual' OR NOT paused)
          AND (NOT me.manual_only OR d.origin IN ('manual', 'backfill'))
    ), offered AS (
        SELECT * FROM ranked r
        WHERE r.place <= per_kind AND (r.concurrency_group IS NULL OR r.place <= chime.group_room(r.concurrency_group))
        ORDER BY r.not_before, r.id
    )
    SELECT array_agg(o.id), array_agg(o.job_id), array_agg(o.kind), array_agg(o.origin = 'schedule'),
           (SELECT array_agg(DISTINCT d.job_id) FROM due d WHERE d.wanted IS NOT TRUE)
    INTO run_ids, job_ids, kinds, scheduled, doomed FROM offered o;

    IF doomed IS NOT NULL THEN
        PERFORM chime.abandon_runs(doomed);
    END IF;
    next_at := (SELECT min(a.not_before) FROM chime.active_runs a WHERE a.not_before > stamp AND a.not_before < 'infinity');
END $$;

-- Starts offered runs under their job's current definition, as far as their groups have room.
CREATE FUNCTION chime.start_runs(node bigint, of_kind text, run_ids bigint[], tokens bigint[])
RETURNS SETOF chime.started_run LANGUAGE plpgsql AS $$
DECLARE
    me chime.leases;
    groups text[];
    stamp timestamptz;
BEGIN
    IF NOT chime.act_as(node) THEN
        RETURN;
    END IF;
    SELECT * INTO me FROM chime.leases WHERE node_id = node;
    -- Lock, then count. The lock is advisory so that an open edit of the group's row blocks nothing.
    groups := ARRAY(
        SELECT g.name FROM (
            SELECT DISTINCT (SELECT j.concurrency_group FROM chime.cron_jobs j WHERE j.id = a.job_id) AS name
            FROM chime.active_runs a WHERE a.id = ANY (run_ids) OFFSET 0) g
        WHERE CASE WHEN g.name IS NOT NULL THEN pg_try_advisory_xact_lock(chime.tag_class('group'), hashtext(g.name)) END);
    stamp := clock_timestamp();

    RETURN QUERY
    WITH wanted AS MATERIALIZED (
        SELECT c.token, c.place, a.tid, j.*
        FROM unnest(run_ids, tokens) WITH ORDINALITY c (id, token, place),
             LATERAL (SELECT ctid AS tid, r AS run FROM chime.active_runs r
                      WHERE r.id = c.id AND r.status = 'pending' AND coalesce(r.not_before <= stamp, false)
                        AND (r.origin = 'manual' OR NOT chime.all_paused())
                        AND NOT EXISTS (SELECT FROM chime.cancel_requests x WHERE x.run_id = c.id OFFSET 0)
                        -- The progress row orders a sharded slot's first start against a later slot that would supersede it.
                        -- It is locked first: its holder skips locked shards, which would then not share their slot's fate.
                        AND CASE WHEN r.unstarted AND (SELECT j.shards > 1 FROM chime.cron_jobs j WHERE j.id = r.job_id)
                                 THEN EXISTS (SELECT FROM chime.progress p WHERE p.job_id = r.job_id FOR UPDATE SKIP LOCKED)
                                 ELSE true END
                      FOR UPDATE SKIP LOCKED) a,
             LATERAL (SELECT j.*, chime.fingerprint(j.id, j.version, j.xmin) AS fingerprint FROM chime.cron_jobs j
                      WHERE j.id = (a.run).job_id AND j.kind = of_kind AND chime.abandon_reason(a.run, j) IS NULL
                        AND chime.can_run(me.kinds, me.handlers, me.labels, j.kind, j.command, j.run_on)
                        AND (j.concurrency_group IS NULL OR j.concurrency_group = ANY (groups)) OFFSET 0) j
    ), admitted AS (
        SELECT * FROM (SELECT w.*, row_number() OVER (PARTITION BY w.concurrency_group ORDER BY w.place) AS rank FROM wanted w) w
        WHERE w.concurrency_group IS NULL OR w.rank <= chime.group_room(w.concurrency_group)
    )
    UPDATE chime.active_runs a
    SET status = 'running', job_name = j.name, job_version = j.version, owner = j.owner, node = me.name, started_at = stamp,
        node_id = me.node_id, token = j.token, not_before = NULL, unstarted = false, running_in_group = j.concurrency_group,
        sharded = j.shards > 1
    FROM admitted j WHERE a.ctid = j.tid
    RETURNING a.id, a.token, a.job_id, j.name, j.version, j.fingerprint, j.created_at, a.scheduled_for, a.shard,
              greatest(j.shards, a.shard + 1), a.attempt, a.series, chime.success_before(a.job_id, a.scheduled_for, a.shard),
              stamp, j.kind, j.command,
              CASE WHEN jsonb_typeof(j.task_data) = 'object' THEN nullif(j.task_data - 'args', '{}')::text ELSE j.task_data::text END,
              coalesce(a.args, j.task_data -> 'args'),
              j.timezone, j.timeout, j.on_change = 'cancel',
              CASE WHEN j.owner <> current_user AND j.owner <> ALL ((SELECT chime.admins())::text[]) THEN j.owner END;

    UPDATE chime.active_runs a SET unstarted = false
    FROM (SELECT DISTINCT job_id, scheduled_for FROM chime.active_runs
          WHERE id = ANY (run_ids) AND started_at = stamp AND origin = 'schedule' AND attempt = 1) begun,
         LATERAL (SELECT ctid AS tid FROM chime.active_runs
                  WHERE job_id = begun.job_id AND scheduled_for = begun.scheduled_for AND unstarted FOR UPDATE SKIP LOCKED) sibling
    WHERE a.ctid = sibling.tid;
END $$;

-- Returns runs that were started but never begun to the queue. The cleared token fences the earlier start.
CREATE FUNCTION chime.release_runs(node bigint, run_ids bigint[], tokens bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM chime.act_as(node);
    UPDATE chime.active_runs a
    SET status = 'pending', not_before = statement_timestamp(), node = NULL, node_id = NULL, token = NULL, started_at = NULL,
        running_in_group = NULL,
        unstarted = a.origin = 'schedule' AND a.attempt = 1
                    AND coalesce((SELECT j.shards = 1 FROM chime.cron_jobs j WHERE j.id = a.job_id), true)
    WHERE a.id = ANY (run_ids) AND a.token = ANY (tokens) AND a.status = 'running';
END $$;
