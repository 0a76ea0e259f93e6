-- Backfills: running a range of past slots on request.
-- SQL never lists slots. Nodes do, a page at a time, and these functions decide which of them to queue.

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

CALL chime.hold_to_indexes('advance_backfill');

CREATE POLICY readers ON chime.backfill_requests FOR SELECT
USING (owner = (SELECT current_user::text) OR (SELECT chime.reads_all(current_user)));
