-- Leases, on the database's clock, and the takeover of what a dead node left.

CREATE VIEW chime.nodes AS
SELECT node_id AS id, name, applied_version, listening, draining, manual_only, running, kinds, handlers, labels,
       environment, version, zone_data, clock_skew, started_at, last_seen_at, lease, last_seen_at + lease AS lease_until
FROM chime.leases WHERE last_seen_at + lease > statement_timestamp();
COMMENT ON VIEW chime.nodes IS 'Live nodes, with the global version that each has applied.';

CREATE VIEW chime.handlers AS
SELECT handler AS name, n.name AS node, n.id AS node_id FROM chime.nodes n, unnest(n.handlers) handler;
COMMENT ON VIEW chime.handlers IS 'The handlers that live nodes can run, one row for each node that has one.';

-- Takes a lease, unless the database belongs to another environment. Returns that environment's name.
CREATE FUNCTION chime.register_node(
    node bigint, name text, version text, zone_data text, node_environment text, kinds text[], handlers text[], labels text[],
    manual_only boolean, lease interval)
RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    owner_environment text;
BEGIN
    IF NOT EXISTS (SELECT FROM chime.settings) THEN
        INSERT INTO chime.settings DEFAULT VALUES ON CONFLICT DO NOTHING;
    END IF;
    UPDATE chime.settings SET environment = node_environment WHERE environment IS NULL AND node_environment IS NOT NULL;
    SELECT environment INTO owner_environment FROM chime.settings;
    IF owner_environment IS DISTINCT FROM node_environment THEN
        RETURN owner_environment;
    END IF;
    INSERT INTO chime.leases (node_id, name, version, zone_data, environment, kinds, handlers, labels, manual_only, lease)
    VALUES (node, name, version, zone_data, node_environment, kinds, handlers, labels, manual_only, lease);
    RETURN NULL;
END $$;

-- Renews a lease and tells the node what it must know. It reads nothing that an edit or DDL on
-- chime.cron_jobs could block. `renewed` is false once the lease is lost.
CREATE FUNCTION chime.heartbeat(
    node bigint, now_applied bigint, now_listening boolean, now_draining boolean, now_running integer, node_clock timestamptz,
    OUT renewed boolean, OUT read_at timestamptz, OUT peers jsonb, OUT takeover_due boolean, OUT runs_pending boolean,
    OUT cancels jsonb, OUT disowned boolean, OUT schema_version integer)
LANGUAGE plpgsql AS $$
DECLARE
    me chime.leases;
    before chime.leases;
BEGIN
    read_at := statement_timestamp();
    disowned := NOT chime.act_as(node);
    SELECT * INTO before FROM chime.leases WHERE node_id = node;
    UPDATE chime.leases
    SET last_seen_at = clock_timestamp(), applied_version = now_applied, listening = now_listening, draining = now_draining,
        running = now_running, clock_skew = node_clock - read_at
    WHERE node_id = node AND last_seen_at + lease > clock_timestamp() RETURNING * INTO me;
    renewed := FOUND;
    IF (before.draining, before.applied_version IS NULL) <> (me.draining, me.applied_version IS NULL) THEN
        PERFORM pg_notify('chime', 'nodes');
    END IF;

    -- The nodes that share the scheduled slots. One that has gone quiet is left out long before its lease ends.
    SELECT jsonb_agg(jsonb_build_object('id', node_id, 'kinds', kinds, 'handlers', handlers, 'labels', labels) ORDER BY node_id)
               FILTER (WHERE node_id <> node AND NOT draining AND NOT manual_only AND applied_version IS NOT NULL
                         AND last_seen_at > read_at - interval '1.5 seconds'),
           coalesce(bool_or(last_seen_at + lease < read_at), false)
    INTO peers, takeover_due FROM chime.leases WHERE node_id IS NOT NULL;
    runs_pending := EXISTS (SELECT FROM chime.active_runs WHERE not_before IS NOT NULL);
    SELECT jsonb_agg(jsonb_build_array(x.run_id, x.reason)) INTO cancels FROM chime.cancel_requests x
    WHERE x.run_id IS NOT NULL AND (SELECT a.node_id FROM chime.active_runs a WHERE a.id = x.run_id AND a.status = 'running') = node;
    schema_version := (SELECT max(m.version) FROM chime.migrations m);
END $$;

-- Takes over from nodes without a lease, and tidies what no node is looking after. `unanswered` holds the
-- tokens of this node's starts whose reply never came. `ended` are runs for the node to settle; `again` says
-- that some work had to be left.
CREATE FUNCTION chime.sweep(node bigint, unanswered bigint[], OUT ended bigint[], OUT again boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    found_runs record;
    statuses text[];
BEGIN
    PERFORM chime.act_as(node);
    -- A frozen node's backend keeps its locks through timeouts and cancels, as does one whose socket stalled.
    PERFORM chime.end_backend(b.pid)
    FROM chime.tagged_backends('node') b LEFT JOIN chime.nodes n ON chime.tag(n.id) = b.tag
    WHERE (SELECT CASE WHEN n.id IS NULL THEN s.xact_start < statement_timestamp() - interval '100 ms'
                       ELSE s.xact_start < statement_timestamp() - greatest(n.lease, '10 s') END
           FROM pg_stat_get_activity(b.pid) s);
    -- A command that was stuck in a socket can arrive after its run was given up. A tag is the low bits of a recent id.
    PERFORM chime.end_backend(b.pid) FROM chime.tagged_backends('run') b, chime.run_ids ids
    WHERE (SELECT r.status IN ('lost', 'timed_out', 'cancelled') FROM chime.runs r
           WHERE r.id = ids.last_value - chime.tag(ids.last_value - b.tag) LIMIT 1);
    DELETE FROM chime.leases WHERE node_id IN (
        SELECT node_id FROM chime.leases WHERE last_seen_at + lease < statement_timestamp() FOR UPDATE SKIP LOCKED);

    SELECT array_agg(id) FILTER (WHERE orphaned) AS orphans, array_agg(token) FILTER (WHERE orphaned) AS tokens,
           array_agg(format('node "%s" stopped or lost its lease during the run', a.node)) FILTER (WHERE orphaned) AS errors,
           array_agg(id) FILTER (WHERE status = 'running' AND token = ANY (unanswered)) AS never_begun,
           array_agg(id) FILTER (WHERE finished_at IS NOT NULL) AS ended
    INTO found_runs
    FROM (SELECT id, token, status, r.node, finished_at,
                 status = 'running' AND node_id NOT IN (SELECT node_id FROM chime.leases) AS orphaned
          FROM chime.active_runs r
          WHERE status = 'running' OR finished_at < statement_timestamp() - interval '5 seconds'
             OR finished_at IS NOT NULL AND node_id IS NULL) a;

    IF found_runs.never_begun IS NOT NULL THEN
        PERFORM chime.release_runs(node, found_runs.never_begun, unanswered), pg_notify('chime', 'runs');
    END IF;
    IF found_runs.orphans IS NOT NULL THEN
        statuses := chime.finish_runs(node, found_runs.orphans, found_runs.tokens,
                                      array_fill('lost'::text, ARRAY[cardinality(found_runs.orphans)]), '{}', found_runs.errors, '{}');
        PERFORM pg_notify('chime', 'runs');
    END IF;

    -- A request can reach a run that is pending again, or over.
    IF EXISTS (SELECT FROM chime.cancel_requests) THEN
        PERFORM chime.drop_pending(array_agg(run_id), array_agg(reason), 'cancelled') FROM chime.cancel_requests;
        DELETE FROM chime.cancel_requests WHERE run_id IN (
            SELECT run_id FROM chime.cancel_requests x
            WHERE NOT EXISTS (SELECT FROM chime.active_runs a WHERE a.id = x.run_id AND a.finished_at IS NULL) FOR UPDATE SKIP LOCKED);
    END IF;
    PERFORM chime.compact_versions();
    ended := coalesce(found_runs.orphans || found_runs.ended, '{}');
    again := coalesce('running' = ANY (statuses), false);
END $$;

-- Gives up a lease. Runs that the node had not ended become lost, and others may take its slots at once.
CREATE FUNCTION chime.leave(node bigint, unanswered bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- This waits, because the node's last heartbeat often still holds the row.
    DELETE FROM chime.leases WHERE node_id = node;
    PERFORM chime.sweep(node, unanswered);
    PERFORM pg_notify('chime', 'nodes');
END $$;

-- False when a run's connection must have died in silence: its backend is gone, or has long been waiting
-- for a node that thinks it is waiting for the backend.
CREATE FUNCTION chime.is_executing(run_id bigint, backend integer, patience interval) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp
RETURN EXISTS (
    SELECT FROM pg_stat_activity s
    WHERE (s.pid = backend OR s.pid IN (SELECT b.pid FROM chime.tagged_backends('run') b WHERE b.tag = chime.tag(run_id)))
      AND (s.state LIKE 'idle%' AND s.state_change < clock_timestamp() - patience) IS NOT TRUE);

-- These functions serve every firing, on tables that go from empty to huge within a second. Their plans are
-- cached, so they are held to index lookups, which are right at any size.
DO $$
DECLARE
    routine text;
BEGIN
    FOREACH routine IN ARRAY '{read_jobs, job_ids_after, drop_pending, abandon_runs, cancel_runs, record_plans, record_slots,
        start_slots, success_before, grant_instances, offer_runs, start_runs, release_runs, cut_batch, finish_runs,
        settle_shards, settle_runs, heartbeat}'::text[]
    LOOP
        EXECUTE format('ALTER FUNCTION chime.%I SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off
                        SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET enable_memoize = off
                        SET plan_cache_mode = force_generic_plan', routine);
    END LOOP;
END $$;
