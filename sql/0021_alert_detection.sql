-- Holding runs against the alert rules: what raises an alert, and what ends one.

-- One row for each thing that is wrong, from its alert until the job's next success.
CREATE TABLE chime.alert_incidents (
    job_id    bigint,
    rule_id   bigint,
    condition text,
    since     timestamptz NOT NULL,
    PRIMARY KEY (job_id, rule_id, condition)
);
COMMENT ON TABLE chime.alert_incidents IS 'Private. What has been alerted and has not recovered.';

CREATE TABLE chime.alert_failures (
    run_id         bigint PRIMARY KEY,
    job_id         bigint NOT NULL,
    finished_at    timestamptz NOT NULL,
    error          text,
    streak         bigint NOT NULL,
    -- The job had succeeded again when this was recorded.
    streak_over    boolean NOT NULL,
    success_before timestamptz
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
COMMENT ON TABLE chime.alert_failures IS 'Private. Failures that no node has held against the rules yet.';

-- Slots that had queued behind a failing run would otherwise all run, though its failure opened the circuit breaker.
CREATE FUNCTION chime.skip_waiting_slots(job bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM chime.drop_pending(array_agg(a.id), array_agg('the job was suspended by its circuit breaker (suspend_after)'::text), 'skipped')
    FROM chime.cron_jobs j, chime.progress p, chime.active_runs a
    WHERE (j.id, p.job_id, a.job_id) = (job, job, job) AND j.suspend_after IS NOT NULL AND j.run_at IS NULL
      AND a.unstarted AND a.scheduled_for < chime.suspended_until(j, p)
    HAVING count(*) > 0;
END $$;

-- Fires as a failure is settled, so a streak is seen however soon it ends. It waits for no lock.
CREATE FUNCTION chime.note_failure() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    streak bigint;
    success_before timestamptz;
    streak_over boolean;
    success_id bigint;
BEGIN
    PERFORM chime.skip_waiting_slots(OLD.job_id);
    IF NOT EXISTS (SELECT FROM chime.alert_rules_of(OLD.job_id, OLD.job_name) r WHERE r.failures_in_a_row IS NOT NULL) THEN
        RETURN NULL;
    END IF;
    SELECT p.failures_in_a_row, p.last_success_at, coalesce(p.last_success_at >= OLD.finished_at, false)
    INTO streak, success_before, streak_over FROM chime.progress p WHERE p.job_id = OLD.job_id;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF streak_over THEN
        -- The summary has forgotten this streak, so it is counted in the history.
        SELECT r.id, r.finished_at INTO success_id, success_before FROM ONLY chime.runs r
        WHERE r.job_name = ANY (ARRAY[OLD.job_name]) AND r.id < OLD.id AND r.status = 'succeeded'
        ORDER BY r.job_name DESC, r.id DESC LIMIT 1;
        SELECT count(DISTINCT (r.scheduled_for, r.shard, r.series)) INTO streak FROM (
            SELECT * FROM ONLY chime.runs r
            WHERE r.job_name = ANY (ARRAY[OLD.job_name]) AND r.id > coalesce(success_id, 0) AND r.id <= OLD.id
            ORDER BY r.job_name DESC, r.id DESC LIMIT 10000) r
        WHERE r.status IN ('failed', 'timed_out', 'lost');
    END IF;
    INSERT INTO chime.alert_failures
    VALUES (OLD.id, OLD.job_id, OLD.finished_at, concat_ws(': ', OLD.status, left(OLD.error, 1000)), streak, streak_over, success_before)
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER note_failure AFTER DELETE ON chime.active_runs
FOR EACH ROW WHEN (OLD.status IN ('failed', 'timed_out', 'lost') AND NOT OLD.retried) EXECUTE FUNCTION chime.note_failure();

-- Alerts, unless the same thing has been alerted and has not recovered.
CREATE FUNCTION chime.open_incident(
    rule chime.alert_rules, job bigint, condition text, since timestamptz, run bigint, summary text, detail text)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO chime.alert_incidents VALUES (job, rule.id, condition, since) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        INSERT INTO chime.alert_log (channel, rule_id, job_id, job_name, run_id, event, condition, summary, detail)
        SELECT rule.channel, rule.id, j.id, j.name, run, 'alert', condition, summary, detail FROM chime.cron_jobs j WHERE j.id = job;
    END IF;
END $$;

-- Ends the incidents that began before a success. A run that is too long keeps its incident while it lasts.
CREATE FUNCTION chime.close_incidents(succeeded bigint, success_at timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    WITH closed AS (
        DELETE FROM chime.alert_incidents i USING chime.alert_rules r
        WHERE i.job_id = succeeded AND i.since < success_at AND r.id = i.rule_id
          AND NOT (i.condition = 'running_longer_than' AND EXISTS (
              SELECT FROM chime.active_runs a
              WHERE a.job_id = succeeded AND a.status = 'running' AND a.started_at + r.running_longer_than < clock_timestamp()))
        RETURNING i.*, r.channel, r.send_recovery AND r.enabled AS wanted)
    INSERT INTO chime.alert_log (channel, rule_id, job_id, job_name, event, condition, summary)
    SELECT c.channel, c.rule_id, j.id, j.name, 'recovery', c.condition,
           CASE c.condition WHEN 'failures_in_a_row' THEN 'has succeeded again after failing'
                            WHEN 'running_longer_than' THEN 'has succeeded after running too long'
                            ELSE 'has succeeded again after a time without success' END
    FROM closed c JOIN chime.cron_jobs j ON j.id = c.job_id WHERE c.wanted ORDER BY c.since;
END $$;

-- Holds new failures and running runs against the rules. Its cost does not depend on the number of jobs.
-- Returns whether there is anything to watch or to deliver.
CREATE FUNCTION chime.detect_alerts(node bigint) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    horizon timestamptz := now() - interval '30 days';
    shortest interval;
    failure record;
BEGIN
    IF NOT (EXISTS (SELECT FROM chime.alert_rules WHERE enabled) OR EXISTS (SELECT FROM chime.alert_failures)
            OR EXISTS (SELECT FROM chime.alert_incidents) OR EXISTS (SELECT FROM chime.alert_log WHERE delivered_at IS NULL)
            OR coalesce((SELECT min(delivered_at) FROM chime.alert_log) < horizon, false)) THEN
        RETURN false;
    ELSIF NOT chime.take_alerting_turn(node) THEN
        RETURN true;
    END IF;

    FOR failure IN
        WITH taken AS (
            DELETE FROM chime.alert_failures WHERE run_id = ANY (ARRAY(SELECT run_id FROM chime.alert_failures ORDER BY run_id LIMIT 5000))
            RETURNING *)
        SELECT t.*, (SELECT j.name FROM chime.cron_jobs j WHERE j.id = t.job_id) AS job_name FROM taken t ORDER BY t.finished_at, t.run_id
    LOOP
        PERFORM chime.close_incidents(failure.job_id, failure.success_before)
        WHERE EXISTS (SELECT FROM chime.alert_incidents i WHERE i.job_id = failure.job_id AND i.since < failure.success_before);
        PERFORM chime.open_incident(
            r, failure.job_id, 'failures_in_a_row', failure.finished_at, failure.run_id,
            CASE WHEN failure.streak = 1 THEN 'has failed' ELSE format('has failed %s times in a row', failure.streak) END, failure.error)
        FROM chime.alert_rules_of(failure.job_id, failure.job_name) r
        -- The earlier failures of a streak that is over may have been alerted, and have recovered, already.
        WHERE failure.streak = r.failures_in_a_row OR failure.streak > r.failures_in_a_row AND NOT failure.streak_over;
    END LOOP;

    shortest := (SELECT min(running_longer_than) FROM chime.alert_rules WHERE enabled);
    IF shortest IS NOT NULL THEN
        PERFORM chime.open_incident(
            r, a.job_id, 'running_longer_than', a.started_at + r.running_longer_than, a.id,
            format('has been running for more than %s', r.running_longer_than), format('run %s on node %s', a.id, a.node))
        FROM chime.active_runs a, chime.alert_rules_of(a.job_id, a.job_name) r
        WHERE a.status = 'running' AND a.started_at < now() - shortest AND a.started_at + r.running_longer_than < now();
    END IF;

    DELETE FROM chime.alert_log WHERE id = ANY (ARRAY(
        SELECT id FROM chime.alert_log WHERE delivered_at < horizon ORDER BY delivered_at LIMIT 1000));
    RETURN true;
END $$;

-- Sends recoveries, and forgets what belongs to a job, rule or channel that is gone. Returns how many incidents
-- stay open, or NULL when it was another node's turn.
CREATE FUNCTION chime.review_incidents(node bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_custom_plan AS $$
BEGIN
    IF NOT chime.take_alerting_turn(node) THEN
        RETURN NULL;
    END IF;
    -- A job's failures come first, or one of them would alert again for the streak that has just recovered.
    PERFORM chime.close_incidents(job_id, last_success_at) FROM (
        SELECT DISTINCT i.job_id, p.last_success_at
        FROM chime.alert_incidents i, LATERAL (SELECT last_success_at FROM chime.progress WHERE job_id = i.job_id OFFSET 0) p
        WHERE i.since < p.last_success_at AND i.job_id NOT IN (SELECT job_id FROM chime.alert_failures) LIMIT 10000) recovered;
    DELETE FROM chime.alert_incidents i
    WHERE NOT EXISTS (SELECT FROM chime.cron_jobs j, chime.alert_rules_of(j.id, j.name) r
                      WHERE j.id = i.job_id AND j.deleted_at IS NULL AND r.id = i.rule_id OFFSET 0);
    -- When a channel is renamed or replaced, its alerts follow their rule. One statement, so that both see one state.
    WITH homeless AS (
        SELECT a.id, (SELECT r.channel FROM chime.alert_rules r WHERE r.id = a.rule_id) AS channel FROM chime.alert_log a
        WHERE a.delivered_at IS NULL AND a.channel NOT IN (SELECT name FROM chime.alert_channels)
    ), moved AS (
        UPDATE chime.alert_log a SET channel = h.channel FROM homeless h WHERE a.id = h.id AND h.channel IS NOT NULL
    )
    DELETE FROM chime.alert_log a USING homeless h WHERE a.id = h.id AND h.channel IS NULL;
    RETURN (SELECT count(*) FROM chime.alert_incidents);
END $$;

-- Watched jobs that have had a slot since their last success. SQL cannot count slots, so a node does, from
-- `since`. This reads the summary of every job only if a rule is for all jobs.
CREATE FUNCTION chime.jobs_without_success(after bigint, page integer)
RETURNS TABLE (job_id bigint, rule_id bigint, periods integer, since timestamptz, read_at timestamptz, cron_expr text,
               every interval, run_at timestamptz, timezone text, starts_at timestamptz, ends_at timestamptz, schedule_set_at timestamptz)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET max_parallel_workers_per_gather = 0
SET plan_cache_mode = force_custom_plan AS $$
#variable_conflict use_column
DECLARE
    resumed_at timestamptz := (SELECT s.resumed_at FROM chime.settings s);
    everyone boolean;
    watched bigint[];
BEGIN
    SELECT bool_or(r.job IS NULL), array_agg(r.job_id) || array_agg((SELECT j.id FROM chime.cron_jobs j WHERE j.name = r.job))
    INTO everyone, watched FROM chime.alert_rules r WHERE r.enabled AND r.periods_without_success IS NOT NULL;
    IF everyone IS NULL OR chime.all_paused() THEN
        RETURN;
    END IF;
    RETURN QUERY
    SELECT p.job_id, j.rule_id, j.periods, greatest(p.last_success_at, j.slots_since, resumed_at), now(), j.cron_expr, j.every,
           j.run_at, j.timezone, j.starts_at, j.ends_at, j.schedule_set_at
    FROM (SELECT * FROM (
              SELECT job_id, last_success_at FROM chime.progress
              WHERE job_id > after AND (everyone OR job_id = ANY (watched))
                AND (next_run_at < now() OR next_run_at IS NOT NULL AND last_slot > coalesce(last_success_at, '-infinity'))
              OFFSET 0) behind
          ORDER BY job_id) p,
         LATERAL (SELECT j.*, r.id AS rule_id, r.periods_without_success AS periods
                  FROM chime.cron_jobs j, chime.alert_rules_of(j.id, j.name) r
                  WHERE j.id = p.job_id AND j.enabled AND j.deleted_at IS NULL AND j.run_at IS NULL
                    AND r.periods_without_success IS NOT NULL
                    AND NOT EXISTS (SELECT FROM chime.alert_incidents i
                                    WHERE (i.job_id, i.rule_id, i.condition) = (j.id, r.id, 'periods_without_success'))
                  OFFSET 0) j
    ORDER BY p.job_id FETCH FIRST (page) ROWS WITH TIES;
END $$;

-- Alerts for those that a node found to be late, unless they have succeeded meanwhile.
CREATE FUNCTION chime.alert_no_success(node bigint, job_ids bigint[], rule_ids bigint[], sinces timestamptz[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    IF NOT chime.take_alerting_turn(node) THEN
        RETURN false;
    END IF;
    PERFORM chime.open_incident(
        r, c.job_id, 'periods_without_success', c.since, NULL,
        format('has had no success for %s period%s', r.periods_without_success, CASE WHEN r.periods_without_success > 1 THEN 's' END),
        concat_ws('; ', 'state: ' || s.state, 'last run: ' || s.last_status,
                  'last success: ' || coalesce(date_trunc('second', s.last_success_at)::text, 'never'), s.problem))
    FROM unnest(job_ids, rule_ids, sinces) c (job_id, rule_id, since) JOIN chime.alert_rules r ON r.id = c.rule_id,
         LATERAL (SELECT * FROM chime.job_status WHERE id = c.job_id OFFSET 0) s
    WHERE (s.last_success_at > c.since) IS NOT TRUE AND s.enabled;
    RETURN true;
END $$;
