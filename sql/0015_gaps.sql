-- Slots with no success.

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

CALL chime.hold_to_indexes('gaps_of', 'unrun_between');

CREATE POLICY readers ON chime.pruned_slots FOR SELECT
USING ((SELECT chime.reads_all(current_user)) OR EXISTS (SELECT FROM chime.cron_jobs j WHERE j.id = job_id));
CREATE POLICY readers ON chime.pruned_in_stretches FOR SELECT
USING ((SELECT chime.reads_all(current_user)) OR EXISTS (SELECT FROM chime.cron_jobs j WHERE j.id = job_id));
