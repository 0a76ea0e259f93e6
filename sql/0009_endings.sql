-- How runs end. Every ending is a compare-and-set on the run's token.

-- The fence: records success inside the job's own transaction, and raises if the run was taken over, so that
-- the effect and the record commit together or not at all. A read-only transaction has no effect to fence
-- and cannot write: it gets false, and the node records its success afterwards.
CREATE FUNCTION chime.commit_run(run_id bigint, run_token bigint, run_output text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    IF current_setting('transaction_read_only') = 'on' THEN
        IF pg_current_xact_id_if_assigned() IS NULL THEN
            RETURN false;
        END IF;
        RAISE read_only_sql_transaction USING
            MESSAGE = 'the job wrote and then made its transaction read-only, so its success cannot commit with it',
            HINT = 'Remove READ ONLY, or set "transaction": false in task_data.';
    END IF;
    UPDATE chime.active_runs SET status = 'succeeded', finished_at = clock_timestamp(), output = run_output
    WHERE id = run_id AND token = run_token AND status = 'running';
    IF NOT FOUND THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format('run %s was taken over, so its work is rolled back', run_id);
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION chime.row_count_line(row_count bigint) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN row_count = 1 THEN '1 row' ELSE row_count::text || ' rows' END;

-- Runs a list of [way, statement], and returns their row counts. A query goes through a cursor, so that the
-- server need not hold its rows.
CREATE FUNCTION chime.run_script(steps jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    row_count bigint;
    discarded record;
    counts text;
BEGIN
    FOR step IN 0 .. pg_catalog.jsonb_array_length(steps) - 1 LOOP
        IF steps -> step ->> 0 = 'query' THEN
            row_count := 0;
            FOR discarded IN EXECUTE steps -> step ->> 1 LOOP
                row_count := row_count + 1;
            END LOOP;
        ELSE
            EXECUTE steps -> step ->> 1;
            CONTINUE WHEN steps -> step ->> 0 = 'block';
            GET DIAGNOSTICS row_count = ROW_COUNT;
        END IF;
        counts := pg_catalog.concat_ws(pg_catalog.chr(10), counts, chime.row_count_line(row_count));
    END LOOP;
    RETURN counts;
END $$;

-- Runs jobs in turn, each in a transaction of its own and on a clean session, which saves a
-- burst its round trips. No job begins after the deadline or after an edit of its row; the node releases
-- those. `done` says how many ran. It has no SET clause, which would forbid COMMIT and reach the jobs.
-- A lone write is its own command. Any other job's command calls chime.run_script($1) with its script.
CREATE PROCEDURE chime.run_batch(
    run_ids bigint[], tokens bigint[], job_ids bigint[], fingerprints bigint[], commands text[], scripts jsonb[],
    contexts text[], zones text[], deadline timestamptz, INOUT done integer DEFAULT 0)
LANGUAGE plpgsql AS $$
DECLARE
    run_class integer := chime.tag_class('run');
    run_id bigint;
    next_fingerprint bigint;
    row_count bigint;
    counts text;
BEGIN
    FOREACH run_id IN ARRAY run_ids LOOP
        done := done + 1;
        -- One expression, because each is set up anew in every transaction.
        IF pg_catalog.num_nulls(pg_catalog.pg_try_advisory_xact_lock_shared(run_class, chime.tag(run_id)),
                                pg_catalog.set_config('chime.run', contexts[done], true),
                                CASE WHEN zones[done] IS NOT NULL THEN pg_catalog.set_config('TimeZone', zones[done], true) END) >= 0
           AND scripts[done] IS NULL
        THEN
            EXECUTE commands[done];
            GET DIAGNOSTICS row_count = ROW_COUNT;
        ELSE
            EXECUTE commands[done] INTO counts USING scripts[done];
        END IF;

        -- Deferred triggers run first, while the job's role and settings still hold. The reset comes before
        -- the commit, because the next transaction begins with the defaults that hold then.
        SET CONSTRAINTS ALL IMMEDIATE;
        RESET SESSION AUTHORIZATION;
        RESET ALL;
        UNLISTEN *;
        IF pg_catalog.current_setting('transaction_read_only') = 'on' THEN
            PERFORM chime.commit_run(run_id, tokens[done], NULL);
            COMMIT;
        END IF;

        -- The fence of chime.commit_run, written out because a call and a second statement would cost a
        -- quarter of the rate. It also looks at the next job's row.
        SET LOCAL enable_seqscan = off;
        UPDATE chime.active_runs
        SET status = 'succeeded', finished_at = pg_catalog.clock_timestamp(),
            output = CASE WHEN scripts[done] IS NULL THEN chime.row_count_line(row_count) ELSE counts END
        WHERE id = run_id AND token = tokens[done] AND status = 'running'
        RETURNING (SELECT chime.fingerprint(j.id, j.version, j.xmin) FROM chime.cron_jobs j WHERE j.id = job_ids[done + 1])
        INTO STRICT next_fingerprint;
        COMMIT;

        EXECUTE 'CLOSE ALL';
        DEALLOCATE ALL;
        DISCARD TEMP;
        DISCARD SEQUENCES;
        -- Session locks go after the commit, or their next holder would not see this job's work.
        EXIT WHEN (pg_catalog.pg_advisory_unlock_all() IS NOT NULL AND next_fingerprint = fingerprints[done + 1]
                   AND pg_catalog.clock_timestamp() < deadline) IS NOT TRUE;
    END LOOP;
END $$;

-- For a batch that can begin no more runs: releases those behind the first that has not ended, and returns
-- the place of that one (from 1), which is the only one that may have begun.
CREATE FUNCTION chime.cut_batch(node bigint, run_ids bigint[], tokens bigint[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    first_open integer;
BEGIN
    SELECT min(c.place) INTO first_open FROM unnest(run_ids) WITH ORDINALITY c (id, place)
    WHERE (SELECT r.status FROM chime.runs r WHERE r.id = c.id LIMIT 1) IS DISTINCT FROM 'succeeded';
    PERFORM chime.release_runs(node, run_ids[first_open + 1:], tokens[first_open + 1:]);
    RETURN first_open;
END $$;

-- How long to wait before the next attempt, or NULL for none. The counts include the attempt that just
-- ended; `chance` lies in [0, 1) and adds up to a tenth.
CREATE FUNCTION chime.retry_delay(
    status text, failures integer, crashes integer, max_attempts integer, retry_backoff interval, on_crash text, chance float8)
RETURNS interval LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN status = 'lost' AND on_crash = 'retry' AND crashes <= 3 THEN interval '0'
    WHEN status IN ('failed', 'timed_out') AND failures < max_attempts THEN make_interval(secs =>
        least(3600, date_part('epoch', retry_backoff) * 2 ^ least(failures - 1, 40) * (1 + chance / 10)))
END;

-- Ends running runs and queues their retries. Returns each run's status afterwards, which differs from the
-- one asked for when it had ended already, and is 'running' when its row is locked: ask again.
CREATE FUNCTION chime.finish_runs(
    node bigint, run_ids bigint[], tokens bigint[], statuses text[], outputs text[], errors text[], retry_after interval[])
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    ended_count integer;
BEGIN
    PERFORM chime.act_as(node);
    -- The node may have failed to stop these. The token spares a run that was released and started elsewhere.
    IF statuses && '{lost,timed_out,cancelled}' THEN
        PERFORM chime.end_run_backends(ARRAY(
            SELECT c.id FROM unnest(run_ids, tokens, statuses) c (id, token, status)
            WHERE c.status IN ('lost', 'timed_out', 'cancelled')
              AND c.token = (SELECT a.token FROM chime.active_runs a WHERE a.id = c.id AND a.status = 'running')));
    END IF;

    WITH ending AS MATERIALIZED (
        SELECT c.*, a.tid, a.failures, a.crashes, retry.*
        FROM unnest(run_ids, tokens, statuses, outputs, errors, retry_after) c (id, token, status, output, error, retry_after),
             LATERAL (SELECT ctid AS tid, job_id, origin, slots_since,
                             failures + (c.status IN ('failed', 'timed_out'))::integer AS failures,
                             crashes + (c.status = 'lost')::integer AS crashes
                      FROM chime.active_runs WHERE id = c.id AND token = c.token AND status = 'running' FOR UPDATE SKIP LOCKED) a
        LEFT JOIN LATERAL (
            SELECT chime.retry_delay(c.status, a.failures, a.crashes, j.max_attempts, j.retry_backoff, j.on_crash, random()) AS delay
            FROM chime.cron_jobs j
            WHERE c.status <> 'succeeded' AND j.id = a.job_id
              AND NOT EXISTS (SELECT FROM chime.cancel_requests x WHERE x.run_id = c.id OFFSET 0)
            OFFSET 0) retry ON true
    ), ended AS (
        UPDATE chime.active_runs a
        SET status = e.status, output = e.output, error = e.error, finished_at = clock_timestamp(), retried = e.delay IS NOT NULL,
            node_id = CASE WHEN a.node_id = finish_runs.node THEN a.node_id END
        FROM ending e WHERE a.ctid = e.tid
        RETURNING a.job_id, a.job_name, a.job_version, a.owner, a.scheduled_for, a.shard, a.attempt, a.origin, a.args, a.series,
                  a.slots_since, a.retried, e.failures, e.crashes, a.finished_at + greatest(e.delay, e.retry_after) AS retry_at
    ), retried AS (
        -- The retry keeps its slot's instance through the backoff.
        INSERT INTO chime.active_runs (job_id, job_name, job_version, owner, scheduled_for, shard, attempt, origin, args, series,
                                       slots_since, failures, crashes, status, not_before)
        SELECT job_id, job_name, job_version, owner, scheduled_for, shard, attempt + 1, origin, args, series,
               slots_since, failures, crashes, 'pending', retry_at
        FROM ended WHERE retried
    )
    SELECT count(*) INTO ended_count FROM ended;

    IF 'succeeded' <> ANY (statuses) THEN
        -- A retry of a job that was paused or deleted meanwhile is recorded as cancelled.
        PERFORM chime.abandon_runs(ARRAY(SELECT a.job_id FROM chime.active_runs a WHERE a.id = ANY (run_ids) AND a.retried));
    END IF;
    IF ended_count = cardinality(run_ids) THEN
        RETURN statuses;
    END IF;
    RETURN ARRAY(
        SELECT coalesce((SELECT CASE WHEN a.token = c.token THEN a.status ELSE 'lost' END FROM chime.active_runs a WHERE a.id = c.id),
                        (SELECT r.status FROM ONLY chime.runs r WHERE r.id = c.id), 'lost')
        FROM unnest(run_ids, tokens) WITH ORDINALITY c (id, token, place) ORDER BY c.place);
END $$;

-- Whether a shard of a slot, by default the job's latest, has no success.
CREATE FUNCTION chime.lacks_a_shard(job bigint, slot timestamptz DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql STABLE COST 1 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    slot := coalesce(slot, (SELECT scheduled_for FROM chime.runs WHERE job_id = job ORDER BY scheduled_for DESC LIMIT 1));
    RETURN EXISTS (SELECT FROM chime.runs r WHERE r.job_id = job AND r.scheduled_for = slot
                   GROUP BY r.shard HAVING NOT bool_or(r.status = 'succeeded'));
END $$;

-- A sharded job has succeeded only once all of a slot has, or its good shards would hide a failing one.
CREATE FUNCTION chime.settle_shards(successes chime.active_runs[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE chime.progress p
    SET last_success_at = greatest(p.last_success_at, whole.finished_at),
        failures_in_a_row = CASE WHEN whole.finished_at < p.last_failure_at THEN p.failures_in_a_row ELSE 0 END
    FROM (SELECT job_id, max(finished_at) AS finished_at
          FROM (SELECT job_id, scheduled_for, max(finished_at) AS finished_at FROM unnest(successes) GROUP BY 1, 2 OFFSET 0) s
          WHERE CASE WHEN NOT EXISTS (SELECT FROM chime.active_runs a WHERE a.job_id = s.job_id AND a.scheduled_for = s.scheduled_for
                                                                        AND a.finished_at IS NULL)
                     THEN NOT chime.lacks_a_shard(s.job_id, s.scheduled_for) END
          GROUP BY job_id) whole
    WHERE p.job_id = whole.job_id;
END $$;

-- Moves ended runs into history and sums them up in their jobs' progress. `notices` go before a run's output.
-- A run whose rows are locked stays where it is, for chime.sweep. `unreported` lists the runs that
-- ended without a node to report them.
CREATE FUNCTION chime.settle_runs(node bigint, run_ids bigint[], notices text[], OUT runs_pending boolean, OUT unreported jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    shard_successes chime.active_runs[];
BEGIN
    PERFORM chime.act_as(node);
    IF array_remove(notices, NULL) <> '{}' THEN
        UPDATE chime.active_runs a SET output = concat_ws(E'\n', c.notices, a.output)
        FROM unnest(run_ids, notices) c (id, notices),
             LATERAL (SELECT ctid AS tid FROM chime.active_runs WHERE id = c.id AND c.notices IS NOT NULL FOR UPDATE SKIP LOCKED) locked
        WHERE a.ctid = locked.tid;
    END IF;

    WITH moved AS (
        DELETE FROM chime.active_runs a
        USING unnest(run_ids) c (id),
              LATERAL (SELECT ctid AS tid, job_id FROM chime.active_runs WHERE id = c.id AND finished_at IS NOT NULL
                       FOR UPDATE SKIP LOCKED) locked
              LEFT JOIN LATERAL (SELECT ctid AS tid FROM chime.progress WHERE job_id = locked.job_id FOR UPDATE SKIP LOCKED) p ON true
        WHERE a.ctid = locked.tid
          -- The ctid is invisible if the progress row changed after this statement's snapshot.
          AND CASE WHEN p.tid IS NULL THEN NOT EXISTS (SELECT FROM chime.progress WHERE job_id = locked.job_id OFFSET 0)
                   ELSE EXISTS (SELECT FROM chime.progress WHERE ctid = p.tid OFFSET 0) END
        RETURNING a.*, p.tid AS progress_tid, a.status IN ('failed', 'timed_out', 'lost') AND NOT a.retried AS failure,
                  CASE WHEN a.sharded AND a.status = 'succeeded' THEN a END AS shard_success
    ), archived AS (
        INSERT INTO chime.runs
        SELECT id, job_id, job_name, job_version, scheduled_for, shard, attempt, origin, status, slots, scheduled_through,
               moved.node, started_at, finished_at, output, error, args, series, owner
        FROM moved
    ), summed AS (
        UPDATE chime.progress p
        SET last_run_at = greatest(p.last_run_at, m.started_at),
            last_finished_at = greatest(p.last_finished_at, m.finished_at),
            last_status = CASE WHEN p.last_finished_at > m.finished_at THEN p.last_status ELSE m.statuses[1] END,
            last_success_at = greatest(p.last_success_at, m.success_at),
            last_success_slot = greatest(p.last_success_slot, m.success_slot),
            last_failure_at = greatest(p.last_failure_at, m.failures_at[1]),
            failures_in_a_row = CASE WHEN m.success_at >= coalesce(p.last_failure_at, '-infinity') THEN 0 ELSE p.failures_in_a_row END
                + CASE WHEN m.failures_at IS NULL THEN 0 ELSE (
                      SELECT count(*) FROM unnest(m.failures_at) at
                      WHERE at > coalesce(greatest(p.last_success_at, m.success_at), '-infinity')) END
        FROM (SELECT progress_tid, max(started_at) AS started_at, max(finished_at) AS finished_at, array_agg(status) AS statuses,
                     max(finished_at) FILTER (WHERE status = 'succeeded' AND NOT sharded) AS success_at,
                     max(scheduled_for) FILTER (WHERE status = 'succeeded') AS success_slot,
                     array_agg(finished_at) FILTER (WHERE failure) AS failures_at
              FROM (SELECT progress_tid, scheduled_for, started_at, finished_at, status, sharded, failure FROM moved
                    ORDER BY progress_tid, finished_at DESC, id DESC) latest_first
              GROUP BY progress_tid) m
        WHERE p.ctid = m.progress_tid
    )
    SELECT jsonb_agg(jsonb_build_object(
               'run_id', id, 'job_id', job_id, 'job_name', job_name, 'scheduled_for', scheduled_for, 'shard', shard,
               'attempt', attempt, 'status', status, 'slots', slots, 'error', error) ORDER BY id) FILTER (WHERE node_id IS NULL),
           array_agg(shard_success) FILTER (WHERE sharded AND status = 'succeeded')
    INTO unreported, shard_successes FROM moved;
    IF shard_successes IS NOT NULL THEN
        PERFORM chime.settle_shards(shard_successes);
    END IF;
    runs_pending := EXISTS (SELECT FROM chime.active_runs WHERE not_before IS NOT NULL);
END $$;
