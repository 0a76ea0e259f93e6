-- What users call. Functions that edit chime.cron_jobs run with the caller's rights, so row-level security
-- applies. Those that reach private tables check the caller through chime.require_manager.

CREATE FUNCTION chime.no_such_job(job_name text) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE undefined_object USING MESSAGE = format('job "%s" does not exist', left(job_name, 200)), HINT = CASE
        WHEN EXISTS (SELECT FROM chime.cron_jobs j WHERE j.name = job_name AND chime.may_read(j.owner))
        THEN 'It was deleted. chime.restore() brings it back.'
        -- Only neighbours in name order are compared, so the answer stays quick among a million jobs.
        ELSE chime.did_you_mean(job_name, ARRAY(
                 SELECT near.name FROM (
                     (SELECT j.* FROM chime.cron_jobs j WHERE j.name >= job_name ORDER BY j.name LIMIT 60) UNION ALL
                     (SELECT j.* FROM chime.cron_jobs j WHERE j.name < job_name ORDER BY j.name DESC LIMIT 60)) near
                 WHERE near.deleted_at IS NULL AND chime.may_read(near.owner)))
             || 'chime.job_status lists the jobs.' END;
END $$;

-- The job with this name that is not deleted, if the caller may see it.
CREATE FUNCTION chime.job(name text) RETURNS chime.cron_jobs
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    found_job chime.cron_jobs;
BEGIN
    SELECT * INTO found_job FROM chime.cron_jobs j WHERE j.name = chime.trimmed(job.name) AND j.deleted_at IS NULL;
    IF NOT FOUND OR NOT chime.may_read(found_job.owner) THEN
        PERFORM chime.no_such_job(chime.trimmed(name));
    END IF;
    RETURN found_job;
END $$;

CREATE FUNCTION chime.run(run_id bigint) RETURNS chime.runs
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    found_run chime.runs;
BEGIN
    SELECT * INTO found_run FROM chime.runs r WHERE r.id = run_id;
    IF NOT FOUND OR NOT chime.may_read(found_run.owner) THEN
        RAISE undefined_object USING MESSAGE = format('run %s does not exist', coalesce(run_id::text, 'NULL')),
            HINT = 'chime.runs lists the runs. Old ones are pruned.';
    END IF;
    RETURN found_run;
END $$;

CREATE FUNCTION chime.schedule(
    name text, cron_expr text DEFAULT NULL, command text DEFAULT NULL,
    kind text DEFAULT NULL, timezone text DEFAULT NULL, task_data jsonb DEFAULT NULL,
    every interval DEFAULT NULL, run_at timestamptz DEFAULT NULL, description text DEFAULT NULL,
    starts_at timestamptz DEFAULT NULL, ends_at timestamptz DEFAULT NULL, enabled boolean DEFAULT NULL,
    timeout interval DEFAULT NULL, max_attempts integer DEFAULT NULL, retry_backoff interval DEFAULT NULL,
    on_crash text DEFAULT NULL, max_instances integer DEFAULT NULL, overlap text DEFAULT NULL, catch_up text DEFAULT NULL,
    misfire_grace interval DEFAULT NULL, jitter interval DEFAULT NULL, on_change text DEFAULT NULL, shards integer DEFAULT NULL,
    concurrency_group text DEFAULT NULL, run_on text DEFAULT NULL, repair_window interval DEFAULT NULL,
    delete_after interval DEFAULT NULL, suspend_after integer DEFAULT NULL, suspend_for interval DEFAULT NULL, owner text DEFAULT NULL)
RETURNS bigint LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    INSERT INTO chime.cron_jobs AS j (
        name, cron_expr, command, kind, timezone, task_data, every, run_at, description, starts_at, ends_at, enabled, timeout,
        max_attempts, retry_backoff, on_crash, max_instances, overlap, catch_up, misfire_grace, jitter, on_change, shards,
        concurrency_group, run_on, repair_window, delete_after, suspend_after, suspend_for, owner)
    VALUES (
        name, cron_expr, command, kind, timezone, task_data, every, run_at, description, starts_at, ends_at, enabled, timeout,
        max_attempts, retry_backoff, on_crash, max_instances, overlap, catch_up, misfire_grace, jitter, on_change, shards,
        concurrency_group, run_on, repair_window, delete_after, suspend_after, suspend_for, coalesce(owner, current_user::text))
    ON CONFLICT (name) DO UPDATE SET
        cron_expr = schedule.cron_expr, every = schedule.every, run_at = schedule.run_at, command = schedule.command,
        kind = coalesce(schedule.kind, j.kind), timezone = coalesce(schedule.timezone, j.timezone),
        task_data = coalesce(schedule.task_data, j.task_data), description = coalesce(schedule.description, j.description),
        starts_at = coalesce(schedule.starts_at, j.starts_at), ends_at = coalesce(schedule.ends_at, j.ends_at),
        enabled = coalesce(schedule.enabled, j.enabled), timeout = coalesce(schedule.timeout, j.timeout),
        max_attempts = coalesce(schedule.max_attempts, j.max_attempts), retry_backoff = coalesce(schedule.retry_backoff, j.retry_backoff),
        on_crash = coalesce(schedule.on_crash, j.on_crash), max_instances = coalesce(schedule.max_instances, j.max_instances),
        overlap = coalesce(schedule.overlap, j.overlap), catch_up = coalesce(schedule.catch_up, j.catch_up),
        misfire_grace = coalesce(schedule.misfire_grace, j.misfire_grace), jitter = coalesce(schedule.jitter, j.jitter),
        on_change = coalesce(schedule.on_change, j.on_change), shards = coalesce(schedule.shards, j.shards),
        concurrency_group = coalesce(schedule.concurrency_group, j.concurrency_group), run_on = coalesce(schedule.run_on, j.run_on),
        repair_window = coalesce(schedule.repair_window, j.repair_window), delete_after = coalesce(schedule.delete_after, j.delete_after),
        suspend_after = coalesce(schedule.suspend_after, j.suspend_after), suspend_for = coalesce(schedule.suspend_for, j.suspend_for),
        owner = coalesce(schedule.owner, j.owner), deleted_at = NULL
    RETURNING j.id;
END;
COMMENT ON FUNCTION chime.schedule IS 'Creates a job, or replaces its schedule and command. Other columns change only when named. Returns the id.';

CREATE FUNCTION chime.unschedule(name text, missing_ok boolean DEFAULT false) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE chime.cron_jobs j SET deleted_at = clock_timestamp() WHERE j.name = chime.trimmed(unschedule.name) AND j.deleted_at IS NULL;
    IF FOUND THEN
        RETURN true;
    ELSIF missing_ok IS NOT TRUE THEN
        PERFORM chime.require_manager((chime.job(name)).owner);
    END IF;
    RETURN false;
END $$;
COMMENT ON FUNCTION chime.unschedule IS 'Deletes a job softly. Returns whether there was one.';

CREATE FUNCTION chime.restore(name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE chime.cron_jobs j SET deleted_at = NULL WHERE j.name = chime.trimmed(restore.name) AND j.deleted_at IS NOT NULL;
    IF NOT FOUND THEN
        PERFORM chime.require_manager((chime.job(name)).owner);
    END IF;
END $$;
COMMENT ON FUNCTION chime.restore IS 'Brings back a job that was deleted softly.';

CREATE FUNCTION chime.set_enabled(name text, enabled boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    job chime.cron_jobs := chime.job(name);
BEGIN
    PERFORM chime.require_manager(job.owner);
    UPDATE chime.cron_jobs j SET enabled = set_enabled.enabled WHERE j.id = job.id;
END $$;

CREATE FUNCTION chime.pause(name text) RETURNS void LANGUAGE sql
BEGIN ATOMIC SELECT chime.set_enabled(name, false); END;
COMMENT ON FUNCTION chime.pause IS 'Stops a job''s slots until chime.resume().';

CREATE FUNCTION chime.resume(name text) RETURNS void LANGUAGE sql
BEGIN ATOMIC SELECT chime.set_enabled(name, true); END;
COMMENT ON FUNCTION chime.resume IS 'Lets a paused job have slots again, from now on.';

CREATE FUNCTION chime.pause_all() RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    UPDATE chime.settings SET paused_at = clock_timestamp(), paused_by = chime.caller(), resumed_at = NULL
    WHERE NOT chime.all_paused();
END;
COMMENT ON FUNCTION chime.pause_all IS 'Stops all firing. Slots are recorded as skipped, one-shots and retries wait, and run_now still works.';

CREATE FUNCTION chime.resume_all() RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    UPDATE chime.settings SET resumed_at = clock_timestamp() WHERE chime.all_paused();
    SELECT pg_notify('chime', 'runs');
END;
COMMENT ON FUNCTION chime.resume_all IS 'Ends chime.pause_all().';

CREATE FUNCTION chime.set_group(name text, max_running integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF chime.trimmed(name) IS NULL OR (max_running >= 1) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format('group "%s" with max_running %s is not valid', name, max_running),
            HINT = 'Give a name, and a limit of 1 or more.';
    END IF;
    INSERT INTO chime.concurrency_groups VALUES (chime.trimmed(name), max_running)
    ON CONFLICT ON CONSTRAINT concurrency_groups_pkey DO UPDATE SET max_running = excluded.max_running;
END $$;
COMMENT ON FUNCTION chime.set_group IS 'Creates a concurrency group, or changes its limit.';

CREATE FUNCTION chime.adopt(environment text) RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    UPDATE chime.settings SET environment = lower(chime.trimmed(adopt.environment));
END;
COMMENT ON FUNCTION chime.adopt IS 'Gives the database to the nodes started with this --environment, or with NULL to any node.';

CREATE FUNCTION chime.run_now(name text, scheduled_for timestamptz DEFAULT NULL, args jsonb DEFAULT NULL) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    job chime.cron_jobs := chime.job(name);
    slot timestamptz := coalesce(scheduled_for, clock_timestamp());
    first_run bigint;
BEGIN
    PERFORM chime.require_manager(job.owner);
    IF slot NOT BETWEEN '0001-01-01Z' AND '9999-01-01Z' THEN
        PERFORM chime.refuse(job.name, format('scheduled_for %s is out of range', slot), 'Give a time in the years 1 to 9998.');
    ELSIF pg_column_size(args) > 1048576 THEN
        PERFORM chime.refuse(job.name, format('args has %s bytes, above the limit of 1 MiB', pg_column_size(args)),
                             'Keep the data in a table of your own, and pass its key.');
    END IF;
    first_run := nextval('chime.run_ids');
    INSERT INTO chime.active_runs (id, job_id, job_name, job_version, owner, scheduled_for, shard, origin, status, args, series,
                                   not_before, slots_since)
    SELECT CASE WHEN shard = 0 THEN first_run ELSE nextval('chime.run_ids') END, job.id, job.name, job.version, job.owner,
           slot, shard, 'manual', 'pending', run_now.args, first_run, 'infinity', job.slots_since
    FROM generate_series(0, greatest(job.shards, 1) - 1) shard;
    PERFORM pg_notify('chime', 'runs');
    RETURN first_run;
END $$;
COMMENT ON FUNCTION chime.run_now IS 'Queues a run outside the schedule, even of a paused job. Returns the id of its shard 0.';

CREATE FUNCTION chime.cancel(run_id bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    run chime.runs := chime.run(run_id);
BEGIN
    PERFORM chime.require_manager(run.owner);
    IF run.finished_at IS NULL THEN
        PERFORM chime.cancel_runs(ARRAY[run_id], format('cancelled by %s', chime.caller()));
    END IF;
    RETURN run.finished_at IS NULL;
END $$;
COMMENT ON FUNCTION chime.cancel IS 'Stops a pending or running run, with no retry. Returns false if it had ended already.';

CREATE FUNCTION chime.retry(run_id bigint) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    run chime.runs := chime.run(run_id);
    job chime.cron_jobs;
    rival chime.runs;
    retry_id bigint;
BEGIN
    SELECT * INTO job FROM chime.cron_jobs j WHERE j.id = run.job_id AND j.deleted_at IS NULL;
    PERFORM chime.require_manager(coalesce(job.owner, run.owner));
    IF job.id IS NULL THEN
        PERFORM chime.refuse(run.job_name, format('run %s cannot be retried, because the job is deleted', run_id), 'Restore the job first.');
    ELSIF run.slots > 1 THEN
        PERFORM chime.refuse(job.name, format('run %s stands for %s slots', run_id, run.slots), 'Use chime.backfill() for a stretch of slots.');
    END IF;
    PERFORM chime.lock_extra_runs(job.id);
    SELECT * INTO rival FROM chime.runs r
    WHERE (r.job_id, r.scheduled_for, r.shard, r.series) = (run.job_id, run.scheduled_for, run.shard, run.series)
      AND r.status IN ('pending', 'running', 'succeeded') LIMIT 1;
    IF FOUND THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('job "%s": run %s cannot be retried, because %s', job.name, run_id,
                             CASE WHEN rival.id = run_id THEN 'it' ELSE format('run %s of the same slot', rival.id) END
                             || CASE WHEN rival.status = 'succeeded' THEN ' succeeded' ELSE ' is ' || rival.status END),
            HINT = 'To run a slot again whatever came of it, use chime.run_now(name, scheduled_for).';
    END IF;
    INSERT INTO chime.active_runs (job_id, job_name, job_version, owner, scheduled_for, shard, attempt, origin, status, args, series,
                                   not_before, slots_since)
    SELECT job.id, job.name, job.version, job.owner, run.scheduled_for, run.shard, max(r.attempt) + 1, run.origin, 'pending',
           run.args, run.series, 'infinity', job.slots_since
    FROM chime.runs r WHERE (r.job_id, r.scheduled_for, r.shard, r.series) = (run.job_id, run.scheduled_for, run.shard, run.series)
    RETURNING id INTO retry_id;
    PERFORM pg_notify('chime', 'runs');
    RETURN retry_id;
END $$;
COMMENT ON FUNCTION chime.retry IS 'Queues the next attempt at a run''s slot, with the same idempotency key. Returns its id.';

-- Serialises whatever adds attempts to a job's past slots, without touching a lock that firing needs.
-- Look for rival attempts in a later statement.
CREATE FUNCTION chime.lock_extra_runs(job bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE feature_not_supported USING MESSAGE = 'a past slot cannot be run again from a transaction with a fixed snapshot',
            HINT = 'It could not see a rival attempt. Use READ COMMITTED.';
    END IF;
    PERFORM pg_advisory_xact_lock(chime.tag_class('extra runs'), chime.tag(job));
END $$;

-- It has no SET clause, which would forbid COMMIT.
CREATE PROCEDURE chime.wait(run_id bigint, timeout interval DEFAULT '1 minute')
LANGUAGE plpgsql AS $$
DECLARE
    deadline timestamptz := pg_catalog.clock_timestamp() + timeout;
    pause float8 := 0.002;
    run chime.runs;
BEGIN
    LOOP
        run := chime.run(run_id);
        EXIT WHEN run.finished_at IS NOT NULL;
        -- No node can see a run that this transaction queued, a fixed snapshot cannot see the run end, and
        -- CREATE INDEX CONCURRENTLY waits for this transaction. Otherwise a transaction block can stay open.
        IF pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL
           OR pg_catalog.current_setting('transaction_isolation') <> 'read committed'
           OR pause > 0.05 AND EXISTS (SELECT FROM pg_catalog.pg_locks l WHERE l.locktype = 'virtualxid' AND NOT l.granted
                                       AND pg_catalog.pg_backend_pid() = ANY (pg_catalog.pg_blocking_pids(l.pid))) THEN
            COMMIT;
        END IF;
        IF pg_catalog.clock_timestamp() >= deadline THEN
            RAISE query_canceled USING MESSAGE = pg_catalog.format('run %s is still %s after %s', run_id, run.status, timeout),
                HINT = 'chime.nodes shows whether a node is live, and chime.job_status the job''s problem.';
        END IF;
        PERFORM pg_catalog.pg_sleep(pause);
        pause := least(pause * 1.5, 0.1);
    END LOOP;
END $$;
COMMENT ON PROCEDURE chime.wait IS 'Returns when the run is final, and fails after the timeout. Call it outside a transaction block.';
