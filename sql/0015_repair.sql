-- Slots with no success, and the two ways to run them again: backfills and repair_window.
-- SQL never lists slots. Nodes do, a page at a time, and these functions decide which of them to queue.

-- A slot's rows are pruned together, so a slot that still has one is known in full, even within `slots`.
CREATE TABLE chime.pruned_slots (
    job_id bigint PRIMARY KEY,
    slots  tstzmultirange NOT NULL
) WITH (fillfactor = 70);
COMMENT ON TABLE chime.pruned_slots IS 'The times in which a job''s slots may have run without a trace left in chime.runs.';

CREATE TABLE chime.pruned_in_stretches (
    job_id bigint,
    run_id bigint,
    shard  integer,
    slots  bigint NOT NULL,
    span   tstzrange NOT NULL,
    PRIMARY KEY (job_id, run_id, shard)
);
COMMENT ON TABLE chime.pruned_in_stretches IS 'Private. Slots of a missed or skipped stretch that ran later, and whose runs were pruned.';

CREATE TABLE chime.backfill_requests (
    id                bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_id            bigint NOT NULL,
    job_name          text NOT NULL,
    owner             text NOT NULL,
    since             timestamptz NOT NULL,
    until             timestamptz NOT NULL,
    shard             integer,
    series            bigint NOT NULL,
    requested_by      text NOT NULL,
    requested_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Slots before this have been dealt with.
    resume_at         timestamptz NOT NULL,
    -- As of the first page. Pruning spares the rest of the range from then on.
    pruned_slots      tstzmultirange,
    total             bigint,
    queued            bigint NOT NULL DEFAULT 0,
    succeeded         bigint NOT NULL DEFAULT 0,
    failed            bigint NOT NULL DEFAULT 0,
    already_succeeded bigint NOT NULL DEFAULT 0,
    already_running   bigint NOT NULL DEFAULT 0,
    pruned            bigint NOT NULL DEFAULT 0,
    left_to_schedule  bigint NOT NULL DEFAULT 0,
    cancelled_because text,
    finished_at       timestamptz
) WITH (fillfactor = 50);
CREATE INDEX backfill_requests_open ON chime.backfill_requests (job_id) WHERE finished_at IS NULL;
CREATE INDEX backfill_requests_finished ON chime.backfill_requests (finished_at) WHERE finished_at IS NOT NULL;
COMMENT ON TABLE chime.backfill_requests IS 'Private. Read chime.backfills.';

CREATE TABLE chime.backfill_slots (
    backfill_id   bigint,
    scheduled_for timestamptz,
    shard         integer,
    PRIMARY KEY (backfill_id, scheduled_for, shard)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
COMMENT ON TABLE chime.backfill_slots IS 'Private. What a backfill has queued and not yet counted as succeeded or failed.';

CREATE TABLE chime.repair_sweeps (
    job_id       bigint PRIMARY KEY,
    -- The job's version and its latest ending when the sweep began.
    job_version  bigint NOT NULL,
    last_ending  timestamptz,
    -- Where the sweep goes on, or NULL between sweeps.
    resume_at    timestamptz,
    -- Where the next sweep begins, and when at the latest.
    again_from   timestamptz NOT NULL,
    again_at     timestamptz
) WITH (fillfactor = 50);
CREATE INDEX repair_sweeps_under_way ON chime.repair_sweeps (job_id) WHERE resume_at IS NOT NULL;
COMMENT ON TABLE chime.repair_sweeps IS 'Private. How far each job''s repair_window has been searched.';
CREATE INDEX cron_jobs_with_repair ON chime.cron_jobs (id) WHERE repair_window IS NOT NULL;

-- A row that records slots which never started. It stands for every shard that has no row of its own.
CREATE FUNCTION chime.is_unrun(status text, shard integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN status IN ('missed', 'skipped') AND shard = 0;

-- Whether a run within a stretch is for one of its slots. A manual run is only if it was given a slot's time, as its
-- fraction of a second shows.
CREATE FUNCTION chime.stands_in(origin text, scheduled_for timestamptz, first_slot timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN origin <> 'manual' OR extract(microseconds FROM scheduled_for - first_slot) % 100000 = 0;

-- What is still open of a run that did not succeed, by shard. Nothing, if a later attempt stands for it.
CREATE FUNCTION chime.gaps_of(
    run bigint, job bigint, first_slot timestamptz, last_slot timestamptz, slot_count bigint, of_shard integer,
    unrun boolean, shards integer)
RETURNS TABLE (shard integer, slots bigint, in_progress boolean) LANGUAGE plpgsql STABLE ROWS 1 AS $$
BEGIN
    RETURN QUERY
    SELECT t.shard, slot_count - sum(t.taken)::bigint, bool_or(t.in_progress) FROM (
        SELECT s, 0::bigint, false FROM generate_series(of_shard, CASE WHEN unrun THEN shards - 1 ELSE of_shard END) s
        UNION ALL
        SELECT r.shard,
               count(DISTINCT r.scheduled_for) FILTER (WHERE r.status = 'succeeded' OR r.series = 0 AND r.finished_at IS NOT NULL
                                                             AND (r.id > run OR r.shard <> of_shard)),
               bool_or(r.finished_at IS NULL)
        FROM chime.runs r
        WHERE r.job_id = job AND r.scheduled_for BETWEEN first_slot AND last_slot AND (r.shard = of_shard OR unrun AND r.shard < shards)
          AND chime.stands_in(r.origin, r.scheduled_for, first_slot)
        GROUP BY r.shard
        UNION ALL
        SELECT p.shard, p.slots, false FROM chime.pruned_in_stretches p
        WHERE slot_count > 1 AND p.job_id = job AND p.run_id = run AND p.shard < shards) t (shard, taken, in_progress)
    GROUP BY t.shard HAVING sum(t.taken) < slot_count;
END $$;

CREATE VIEW chime.gaps WITH (security_invoker) AS
SELECT j.id AS job_id, j.name AS job_name, r.scheduled_for, r.scheduled_through, g.slots, g.shard,
       r.status, r.attempt, r.error, g.in_progress, r.id AS run_id, r.finished_at
FROM chime.runs r
-- The last test leaves out the history of an earlier job with the same id.
JOIN chime.cron_jobs j ON j.id = r.job_id AND j.deleted_at IS NULL AND (r.finished_at >= j.created_at OR r.job_name = j.name)
CROSS JOIN LATERAL chime.gaps_of(r.id, r.job_id, r.scheduled_for, coalesce(r.scheduled_through, r.scheduled_for), r.slots,
                                 r.shard, chime.is_unrun(r.status, r.shard), j.shards) g
WHERE r.status <> 'succeeded' AND r.finished_at IS NOT NULL AND r.series = 0;
COMMENT ON VIEW chime.gaps IS 'Slots with no success, by shard, with their last attempt. Slots whose history was pruned are left out: see chime.pruned_slots.';
COMMENT ON COLUMN chime.gaps.slots IS 'How many slots from scheduled_for through scheduled_through are still open.';
COMMENT ON COLUMN chime.gaps.in_progress IS 'Another attempt is pending or running.';

CREATE VIEW chime.backfills WITH (security_invoker) AS
SELECT id, job_id, job_name, since, until, shard, series <> 0 AS rerun,
       CASE WHEN cancelled_because IS NOT NULL THEN 'cancelled' WHEN finished_at IS NOT NULL THEN 'done'
            WHEN total IS NULL THEN 'pending' ELSE 'running' END AS state,
       total, succeeded, failed, queued - succeeded - failed AS in_progress,
       already_succeeded, already_running, pruned, left_to_schedule,
       total - queued - already_succeeded - already_running - pruned - left_to_schedule AS remaining,
       cancelled_because, requested_by, requested_at, finished_at
FROM chime.backfill_requests;
COMMENT ON VIEW chime.backfills IS 'Each chime.backfill() and its progress. Every shard of a slot counts as one.';

CREATE FUNCTION chime.backfill(name text, since timestamptz, until timestamptz DEFAULT NULL, shard integer DEFAULT NULL,
                               rerun boolean DEFAULT false)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    job chime.cron_jobs := chime.job(name);
    range_end timestamptz := least(until, clock_timestamp());
    forgotten tstzmultirange;
    request bigint;
BEGIN
    PERFORM chime.require_manager(job.owner);
    IF num_nonnulls(job.cron_expr, job.every, job.run_at) = 0 THEN
        PERFORM chime.refuse(job.name, 'it has no schedule, so it has no slots to backfill', 'Use chime.run_now(name, scheduled_for).');
    ELSIF (since >= '0001-01-01Z') IS NOT TRUE THEN
        PERFORM chime.refuse(job.name, format('since %s is out of range', coalesce(since::text, 'NULL')),
                             'Give the time of the first slot to run, in the year 1 or later.');
    ELSIF since >= until THEN
        PERFORM chime.refuse(job.name, format('since %s is not before until %s', since, until),
                             'A backfill covers the slots from since up to, not including, until.');
    ELSIF since >= range_end THEN
        PERFORM chime.refuse(job.name, format('since %s is in the future', since), 'A backfill covers past slots. Check the date and the offset.');
    ELSIF shard NOT BETWEEN 0 AND job.shards - 1 THEN
        PERFORM chime.refuse(job.name, format('shard %s is out of range', shard),
                             format('Give a shard from 0 to %s, or NULL for all.', job.shards - 1));
    ELSIF (SELECT count(*) FROM chime.backfill_requests b WHERE b.job_id = job.id AND b.finished_at IS NULL) >= 1000 THEN
        PERFORM chime.refuse(job.name, 'it has 1000 unfinished backfills, which is the limit',
                             'Wait for them, or use one backfill for the whole range: it leaves out slots that succeeded.');
    END IF;
    SELECT p.slots * tstzmultirange(tstzrange(since, range_end)) INTO forgotten FROM chime.pruned_slots p WHERE p.job_id = job.id;
    IF NOT isempty(forgotten) AND rerun IS NOT TRUE THEN
        RAISE NOTICE 'job "%": history from % to % was pruned, so slots there that have no row in chime.runs are left out',
            job.name, lower(forgotten), upper(forgotten) USING HINT = 'They may have succeeded. rerun => true includes them.';
    END IF;
    INSERT INTO chime.backfill_requests (job_id, job_name, owner, since, until, shard, series, requested_by, resume_at)
    VALUES (job.id, job.name, job.owner, since, range_end, shard, CASE WHEN rerun THEN nextval('chime.run_ids') ELSE 0 END,
            chime.caller(), since)
    RETURNING id INTO request;
    PERFORM pg_notify('chime', 'backfills');
    RETURN request;
END $$;
COMMENT ON FUNCTION chime.backfill IS 'Runs the past slots in [since, until) that have no success, oldest first. Returns an id in chime.backfills.';

CREATE FUNCTION chime.cancel_backfill(backfill_id bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    request chime.backfill_requests := (SELECT b FROM chime.backfill_requests b WHERE b.id = backfill_id AND chime.may_read(b.owner));
    reason text := format('cancelled by %s', chime.caller());
BEGIN
    IF request.id IS NULL THEN
        RAISE undefined_object USING MESSAGE = format('backfill %s does not exist', coalesce(backfill_id::text, 'NULL')),
            HINT = 'chime.backfills lists them.';
    END IF;
    PERFORM chime.require_manager(request.owner);
    UPDATE chime.backfill_requests b SET cancelled_because = reason
    WHERE b.id = request.id AND b.finished_at IS NULL AND b.cancelled_because IS NULL;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM chime.cancel_runs(array_agg(a.id), format('backfill %s was %s', request.id, reason))
    FROM chime.backfill_slots s JOIN chime.active_runs a USING (scheduled_for, shard)
    WHERE s.backfill_id = request.id AND a.job_id = request.job_id AND a.series = request.series AND a.status = 'pending'
    HAVING count(*) > 0;
    PERFORM pg_notify('chime', 'backfills');
    RETURN true;
END $$;
COMMENT ON FUNCTION chime.cancel_backfill IS 'Stops a backfill. Its running runs finish. Returns false if it had ended already.';

-- chime.lock_extra_runs for a node, which must not wait for a user's open transaction.
CREATE FUNCTION chime.try_lock_extra_runs(job bigint) RETURNS boolean
LANGUAGE sql
RETURN pg_try_advisory_xact_lock(chime.tag_class('extra runs'), chime.tag(job));

-- The unrun rows that reach into a range. Scheduled rows never overlap, so of the earlier ones only the last can.
CREATE FUNCTION chime.unrun_between(job bigint, first_slot timestamptz, last_slot timestamptz)
RETURNS TABLE (id bigint, span tstzrange, slots bigint) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT u.id, tstzrange(u.scheduled_for, coalesce(u.scheduled_through, u.scheduled_for), '[]'), u.slots FROM (
        (SELECT r.id, r.scheduled_for, r.scheduled_through, r.slots, r.status, r.shard FROM chime.runs r
         WHERE r.job_id = job AND r.scheduled_for < first_slot AND r.origin = 'schedule' AND r.attempt = 1
         ORDER BY r.scheduled_for DESC LIMIT 1)
        UNION ALL
        SELECT r.id, r.scheduled_for, r.scheduled_through, r.slots, r.status, r.shard FROM chime.runs r
        WHERE r.job_id = job AND r.scheduled_for BETWEEN first_slot AND last_slot) u
    WHERE chime.is_unrun(u.status, u.shard) AND coalesce(u.scheduled_through, u.scheduled_for) >= first_slot;
END $$;

-- Where each shard of a slot stands: in_progress, succeeded, pruned or open. `unrun` says that an unrun row covers it.
CREATE FUNCTION chime.slot_states(job bigint, slot timestamptz, first_shard integer, last_shard integer, unrun boolean, pruned boolean)
RETURNS TABLE (shard integer, state text, attempts integer, repairs bigint, last_status text, last_ending timestamptz)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT r.shard,
           CASE WHEN bool_or(r.status IN ('pending', 'running')) THEN 'in_progress'
                WHEN bool_or(r.status = 'succeeded') THEN 'succeeded'
                WHEN bool_or(r.series = 0 AND r.slots = 1) THEN 'open'
                WHEN unrun AND EXISTS (SELECT FROM chime.pruned_in_stretches p WHERE p.job_id = job AND p.shard = r.shard AND p.span @> slot)
                     OR NOT unrun AND pruned THEN 'pruned'
                ELSE 'open' END,
           greatest(max(r.attempt) FILTER (WHERE r.series = 0), unrun::integer),
           count(*) FILTER (WHERE r.origin = 'repair' AND r.started_at IS NOT NULL),
           -- A repair that a pause dropped says nothing about the slot.
           coalesce((array_agg(r.status ORDER BY r.attempt DESC) FILTER (
                         WHERE r.series = 0 AND (r.origin = 'repair' AND r.error LIKE 'the job was % before this run started') IS NOT TRUE))[1],
                    CASE WHEN unrun THEN 'missed' END),
           max(r.finished_at) FILTER (WHERE r.started_at IS NOT NULL)
    FROM (SELECT shard, status, series, slots, attempt, origin, error, started_at, finished_at FROM chime.runs
          WHERE job_id = job AND scheduled_for = slot AND shard BETWEEN first_shard AND last_shard
          UNION ALL
          SELECT s, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM generate_series(first_shard, last_shard) s) r
    GROUP BY r.shard;
END;

-- How many more past slots may be queued: enough to keep the job's instances busy between two pages.
CREATE FUNCTION chime.room_for_extra_slots(job chime.cron_jobs) RETURNS bigint
LANGUAGE sql STABLE
RETURN least(job.max_instances, 1000) + greatest(1, least(job.max_instances, 1000), 10 / job.shards)
       - (SELECT count(DISTINCT (a.scheduled_for, a.series)) FROM chime.active_runs a
          WHERE a.job_id = job.id AND a.origin IN ('backfill', 'repair') AND a.finished_at IS NULL);

CREATE FUNCTION chime.queue_extra_runs(job chime.cron_jobs, slot timestamptz, shards integer[], attempts integer[], origin text, series bigint)
RETURNS void LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO chime.active_runs (job_id, job_name, job_version, owner, scheduled_for, shard, attempt, origin, series, status,
                                   not_before, slots_since)
    SELECT job.id, job.name, job.version, job.owner, slot, s.shard, CASE WHEN series = 0 THEN s.attempts + 1 ELSE 1 END, origin, series,
           'pending', 'infinity', job.slots_since
    FROM unnest(shards, attempts) s (shard, attempts) ORDER BY s.shard;
    SELECT pg_notify('chime', 'runs');
END;

CREATE FUNCTION chime.count_backfill_endings(request chime.backfill_requests) RETURNS chime.backfill_requests
LANGUAGE plpgsql AS $$
BEGIN
    WITH ended AS (
        DELETE FROM chime.backfill_slots s
        WHERE s.backfill_id = request.id AND NOT EXISTS (
            SELECT FROM chime.active_runs a
            WHERE a.job_id = request.job_id AND a.scheduled_for = s.scheduled_for AND a.shard = s.shard AND a.series = request.series
              AND a.finished_at IS NULL OFFSET 0)
        RETURNING EXISTS (SELECT FROM chime.runs r
                          WHERE r.job_id = request.job_id AND r.scheduled_for = s.scheduled_for AND r.shard = s.shard
                            AND r.series = request.series AND r.status = 'succeeded' OFFSET 0) AS succeeded)
    SELECT request.succeeded + count(*) FILTER (WHERE succeeded), request.failed + count(*) FILTER (WHERE NOT succeeded)
    INTO request.succeeded, request.failed FROM ended;
    RETURN request;
END $$;

-- Takes a backfill one step on. `slots` are its next ones from `page_start` under the definition `fingerprint`, of
-- `slots_left` in all; `problem` is why the job has none. Returns whether anything changed.
CREATE FUNCTION chime.advance_backfill(
    node bigint, backfill bigint, fingerprint bigint, page_start timestamptz, slots timestamptz[], slots_left bigint, problem text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    before chime.backfill_requests;
    request chime.backfill_requests;
    job chime.cron_jobs;
    current boolean;
    scheduled_from timestamptz;
    unrun tstzmultirange;
    room bigint;
    width integer;
    slot timestamptz;
    found_shards record;
BEGIN
    IF NOT chime.act_as(node) THEN
        RETURN false;
    END IF;
    SELECT * INTO before FROM chime.backfill_requests b
    WHERE b.id = backfill AND b.resume_at = page_start AND b.finished_at IS NULL FOR UPDATE SKIP LOCKED;
    IF NOT FOUND OR NOT chime.try_lock_extra_runs(before.job_id) THEN
        RETURN false;
    END IF;
    request := chime.count_backfill_endings(before);

    -- Until the cursor has caught up with an edit, an earlier schedule may still record slots.
    SELECT p.fingerprint = advance_backfill.fingerprint AND p.fingerprint = chime.fingerprint(j.id, j.version, j.xmin),
           CASE WHEN j.run_at IS DISTINCT FROM p.last_slot AND j.run_at IS NOT NULL THEN j.run_at ELSE p.next_run_at END
    INTO current, scheduled_from FROM chime.cron_jobs j JOIN chime.progress p ON p.job_id = j.id WHERE j.id = request.job_id;
    SELECT * INTO job FROM chime.cron_jobs j WHERE j.id = request.job_id AND j.deleted_at IS NULL;
    request.cancelled_because := coalesce(request.cancelled_because, CASE
        WHEN job.id IS NULL OR job.name <> request.job_name AND job.created_at > request.requested_at THEN 'the job was deleted'
        WHEN request.resume_at >= request.until THEN NULL
        WHEN request.shard >= job.shards THEN format('the job no longer has a shard %s', request.shard)
        WHEN current THEN 'the job is invalid: ' || problem END);

    IF current AND request.cancelled_because IS NULL AND request.resume_at < request.until THEN
        width := CASE WHEN request.shard IS NULL THEN job.shards ELSE 1 END;
        request.pruned_slots := coalesce(request.pruned_slots, (SELECT p.slots FROM chime.pruned_slots p WHERE p.job_id = job.id), '{}');
        room := chime.room_for_extra_slots(job);
        IF room > 0 THEN
            unrun := (SELECT range_agg(u.span) FROM chime.unrun_between(job.id, slots[1], slots[cardinality(slots)]) u);
        END IF;
        FOREACH slot IN ARRAY slots LOOP
            IF slot >= scheduled_from THEN
                -- Wait to see what the schedule makes of these slots, unless nothing is going to move it.
                IF NOT job.enabled OR NOT EXISTS (SELECT FROM chime.nodes n WHERE NOT n.manual_only) THEN
                    request.left_to_schedule := slots_left * width;
                    slots_left := 0;
                END IF;
                EXIT;
            END IF;
            EXIT WHEN room <= 0;
            SELECT array_agg(s.shard) FILTER (WHERE s.wanted) AS shards, array_agg(s.attempts) FILTER (WHERE s.wanted) AS attempts,
                   count(*) FILTER (WHERE s.state = 'in_progress') AS running,
                   count(*) FILTER (WHERE s.state = 'succeeded' AND NOT s.wanted) AS succeeded,
                   count(*) FILTER (WHERE s.state = 'pruned' AND NOT s.wanted) AS pruned
            INTO found_shards
            FROM (SELECT *, state = 'open' OR request.series <> 0 AND state <> 'in_progress' AS wanted
                  FROM chime.slot_states(job.id, slot, coalesce(request.shard, 0), coalesce(request.shard, job.shards - 1),
                                         coalesce(unrun @> slot, false), request.pruned_slots @> slot)) s;
            IF found_shards.shards IS NOT NULL THEN
                PERFORM chime.queue_extra_runs(job, slot, found_shards.shards, found_shards.attempts, 'backfill', request.series);
                INSERT INTO chime.backfill_slots SELECT request.id, slot, unnest(found_shards.shards);
                request.queued := request.queued + cardinality(found_shards.shards);
                room := room - 1;
            END IF;
            request.already_running := request.already_running + found_shards.running;
            request.already_succeeded := request.already_succeeded + found_shards.succeeded;
            request.pruned := request.pruned + found_shards.pruned;
            request.resume_at := slot + interval '1 microsecond';
            slots_left := slots_left - 1;
        END LOOP;
        IF slots_left = 0 THEN
            request.resume_at := request.until;
        END IF;
        request.total := request.queued + request.already_running + request.already_succeeded + request.pruned
                         + request.left_to_schedule + slots_left * width;
    END IF;

    IF (request.resume_at >= request.until OR request.cancelled_because IS NOT NULL)
       AND request.queued = request.succeeded + request.failed THEN
        request.finished_at := clock_timestamp();
    END IF;
    IF request IS NOT DISTINCT FROM before THEN
        RETURN false;
    END IF;
    UPDATE chime.backfill_requests b
    SET (resume_at, pruned_slots, total, queued, succeeded, failed, already_succeeded, already_running, pruned, left_to_schedule,
         cancelled_because, finished_at)
      = (request.resume_at, request.pruned_slots, request.total, request.queued, request.succeeded, request.failed,
         request.already_succeeded, request.already_running, request.pruned, request.left_to_schedule,
         request.cancelled_because, request.finished_at)
    WHERE b.id = request.id;
    IF request.failed > before.failed THEN
        -- The repair sweep has passed these slots, and must look again.
        DELETE FROM chime.repair_sweeps s WHERE s.job_id = request.job_id;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION chime.may_repair(job chime.cron_jobs, progress chime.progress) RETURNS boolean
LANGUAGE sql STABLE
RETURN job.repair_window IS NOT NULL AND job.enabled AND job.deleted_at IS NULL AND progress.problem IS NULL
       AND progress.seen_version = job.version AND (progress.failures_in_a_row >= job.suspend_after) IS NOT TRUE;

-- Begins a sweep for each job, of a page after `after`, that has had an ending since its last one or has a repair
-- due. Returns where the next page begins.
CREATE FUNCTION chime.begin_repair_sweeps(node bigint, after bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    page_size constant integer := 500;
    page bigint[] := ARRAY(SELECT id FROM chime.cron_jobs WHERE repair_window IS NOT NULL AND id > after ORDER BY id LIMIT page_size);
    due record;
    horizon timestamptz;
    has_gaps boolean;
BEGIN
    IF page <> '{}' AND chime.act_as(node) AND NOT chime.all_paused() THEN
        FOR due IN
            SELECT j.id, j.version, p.last_finished_at,
                   greatest(CASE WHEN s.job_version = j.version THEN s.again_from END, now() - j.repair_window) AS start
            FROM unnest(page) i (id)
            JOIN chime.progress p ON p.job_id = i.id AND p.last_finished_at IS NOT NULL
            JOIN chime.cron_jobs j ON j.id = p.job_id
            LEFT JOIN chime.repair_sweeps s ON s.job_id = j.id
            WHERE chime.may_repair(j, p) AND s.resume_at IS NULL
              AND ((s.job_version, s.last_ending) IS DISTINCT FROM (j.version, p.last_finished_at) OR s.again_at <= now())
        LOOP
            CONTINUE WHEN NOT chime.try_lock_extra_runs(due.id);
            -- In one snapshot: every slot before the horizon has ended, so the sweep finds all that went wrong there.
            SELECT least((SELECT p.last_slot FROM chime.progress p WHERE p.job_id = due.id),
                         (SELECT min(a.scheduled_for) FROM chime.active_runs a WHERE a.job_id = due.id AND a.series = 0)),
                   EXISTS (SELECT FROM chime.slots_to_repair(due.id, due.start, 1))
            INTO horizon, has_gaps;
            INSERT INTO chime.repair_sweeps AS s
            VALUES (due.id, due.version, due.last_finished_at, CASE WHEN has_gaps THEN due.start END, coalesce(horizon, due.start))
            ON CONFLICT (job_id) DO UPDATE
            SET (job_version, last_ending, resume_at, again_from, again_at)
              = (excluded.job_version, excluded.last_ending, excluded.resume_at, excluded.again_from, NULL)
            WHERE s.resume_at IS NULL;
        END LOOP;
    END IF;
    RETURN page[page_size];
END $$;

-- The first slots and stretches from `start` on in which something went wrong, whatever came of them later.
CREATE FUNCTION chime.slots_to_repair(job bigint, start timestamptz, most integer)
RETURNS TABLE (first_slot timestamptz, last_slot timestamptz, slots bigint) LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text;
    created_at timestamptz;
BEGIN
    SELECT j.name, j.created_at INTO name, created_at FROM chime.cron_jobs j WHERE j.id = job;
    RETURN QUERY
    SELECT lower(u.span), upper(u.span), u.slots FROM chime.unrun_between(job, start, start) u WHERE lower(u.span) < start
    UNION ALL
    (SELECT r.scheduled_for, max(coalesce(r.scheduled_through, r.scheduled_for)), max(r.slots) FROM chime.runs r
     WHERE r.job_id = job AND r.scheduled_for >= start AND r.series = 0 AND r.status IN ('failed', 'timed_out', 'skipped', 'missed')
       AND (r.finished_at >= created_at OR r.job_name = name)
     GROUP BY r.scheduled_for ORDER BY r.scheduled_for LIMIT most);
END $$;

-- When a slot's next repair is due, or NULL after the third. While the job keeps failing they are spread over the
-- window, so that a short outage does not spend them all.
CREATE FUNCTION chime.repair_due(job chime.cron_jobs, last_success_at timestamptz, repairs bigint, last_ending timestamptz)
RETURNS timestamptz LANGUAGE sql STABLE
RETURN CASE
    WHEN repairs >= 3::bigint * job.max_attempts THEN NULL
    WHEN last_ending IS NULL THEN '-infinity'
    WHEN repairs = 0 OR last_success_at > last_ending THEN last_ending + least(job.retry_backoff, job.repair_window / 16)
    WHEN repairs < 2::bigint * job.max_attempts THEN last_ending + job.repair_window / 16
    ELSE last_ending + job.repair_window / 4
END;

-- Takes a job's sweep from `page_start` through `slots`, as far as there is room. It goes on at `page_end`, or ends
-- if that is NULL. Returns whether it moved.
CREATE FUNCTION chime.advance_repair(node bigint, of_job bigint, page_start timestamptz, slots timestamptz[], page_end timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    sweep chime.repair_sweeps;
    job chime.cron_jobs;
    progress chime.progress;
    unrun tstzmultirange;
    room bigint;
    slot timestamptz;
    found_shards record;
BEGIN
    IF NOT chime.act_as(node) OR NOT chime.try_lock_extra_runs(of_job) THEN
        RETURN false;
    END IF;
    SELECT * INTO sweep FROM chime.repair_sweeps s WHERE s.job_id = of_job AND s.resume_at = page_start;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    SELECT * INTO job FROM chime.cron_jobs j WHERE j.id = of_job AND j.version = sweep.job_version;
    SELECT * INTO progress FROM chime.progress p WHERE p.job_id = of_job;
    IF chime.may_repair(job, progress) IS NOT TRUE OR chime.all_paused() THEN
        DELETE FROM chime.repair_sweeps s WHERE s.job_id = of_job;
        RETURN false;
    END IF;

    room := chime.room_for_extra_slots(job);
    IF room <= 0 THEN
        RETURN false;
    END IF;
    unrun := (SELECT range_agg(u.span) FROM chime.unrun_between(of_job, slots[1], slots[cardinality(slots)]) u);
    FOREACH slot IN ARRAY slots LOOP
        IF room <= 0 THEN
            page_end := slot;
            EXIT;
        END IF;
        CONTINUE WHEN slot < now() - job.repair_window;
        SELECT array_agg(s.shard) FILTER (WHERE s.due <= now()) AS shards, array_agg(s.attempts) FILTER (WHERE s.due <= now()) AS attempts,
               min(s.due) FILTER (WHERE s.due > now()) AS later, bool_or(s.due IS NOT NULL OR s.state = 'in_progress') AS unsettled
        INTO found_shards
        FROM (SELECT *, CASE WHEN state = 'open' AND last_status IN ('failed', 'timed_out', 'skipped', 'missed')
                             THEN chime.repair_due(job, progress.last_success_at, repairs, last_ending) END AS due
              FROM chime.slot_states(of_job, slot, 0, job.shards - 1, coalesce(unrun @> slot, false), true)) s;
        IF found_shards.shards IS NOT NULL THEN
            PERFORM chime.queue_extra_runs(job, slot, found_shards.shards, found_shards.attempts, 'repair', 0);
            room := room - 1;
        END IF;
        IF found_shards.unsettled THEN
            sweep.again_from := least(sweep.again_from, slot);
            sweep.again_at := least(sweep.again_at, found_shards.later);
        END IF;
    END LOOP;
    UPDATE chime.repair_sweeps s SET resume_at = page_end, again_from = sweep.again_from, again_at = sweep.again_at
    WHERE s.job_id = of_job;
    RETURN true;
END $$;

-- Holds a function's cached plans to index lookups, which are right however the tables grow.
CREATE PROCEDURE chime.hold_to_indexes(VARIADIC routines text[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    routine text;
BEGIN
    FOREACH routine IN ARRAY routines LOOP
        EXECUTE format('ALTER FUNCTION chime.%I SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off
                        SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET enable_memoize = off
                        SET plan_cache_mode = force_generic_plan', routine);
    END LOOP;
END $$;
CALL chime.hold_to_indexes('gaps_of', 'unrun_between', 'advance_backfill', 'begin_repair_sweeps', 'slots_to_repair', 'advance_repair');

CREATE POLICY readers ON chime.backfill_requests FOR SELECT
USING (owner = (SELECT current_user::text) OR (SELECT chime.reads_all(current_user)));
CREATE POLICY readers ON chime.pruned_slots FOR SELECT
USING ((SELECT chime.reads_all(current_user)) OR EXISTS (SELECT FROM chime.cron_jobs j WHERE j.id = job_id));
CREATE POLICY readers ON chime.pruned_in_stretches FOR SELECT
USING ((SELECT chime.reads_all(current_user)) OR EXISTS (SELECT FROM chime.cron_jobs j WHERE j.id = job_id));
