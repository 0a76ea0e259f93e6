-- The sweep behind repair_window, which finds gaps by itself and queues them as a backfill does.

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

CALL chime.hold_to_indexes('begin_repair_sweeps', 'slots_to_repair', 'advance_repair');
