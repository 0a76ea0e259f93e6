-- How edits are published: the global version, the notification and the record of who changed what.

-- One row for each statement, so editors never wait for each other. The sum of `changes` is the global
-- version, which unlike a maximum also rises for a transaction that commits late.
CREATE TABLE chime.version_log (
    id        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    xid       xid8 NOT NULL DEFAULT pg_current_xact_id(),
    changes   bigint NOT NULL,
    job_ids   bigint[],
    logged_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
-- Compressing the ids would take an eighth of a large edit's time.
ALTER TABLE chime.version_log ALTER job_ids SET STORAGE EXTERNAL;
CREATE INDEX version_log_by_xid ON chime.version_log (xid);
COMMENT ON TABLE chime.version_log IS 'Private. The statements that wrote to cron_jobs.';

-- Each row holds the job as it was before the change. What it became is the next row, or the job itself.
CREATE TABLE chime.job_log AS
SELECT NULL::bigint AS change_id, NULL::text AS operation, NULL::text AS changed_by, NULL::timestamptz AS changed_at,
       NULL::boolean AS ended_slots, j.*
FROM chime.cron_jobs j WITH NO DATA;
CREATE SEQUENCE chime.change_ids OWNED BY chime.job_log.change_id;
ALTER TABLE chime.job_log ADD PRIMARY KEY (change_id), ALTER change_id SET DEFAULT nextval('chime.change_ids');
CREATE INDEX job_log_by_job ON chime.job_log (id, change_id);
COMMENT ON TABLE chime.job_log IS 'Private. Read chime.job_changes.';

-- Rows that are gone, until a node has recorded the slots they still owed.
CREATE TABLE chime.removed_jobs (
    job_id     bigint,
    removed_by xid8 DEFAULT pg_current_xact_id(),
    PRIMARY KEY (job_id, removed_by)
);
COMMENT ON TABLE chime.removed_jobs IS 'Private. Hard deletes that no node has seen yet.';

CREATE FUNCTION chime.global_version() RETURNS bigint
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT coalesce(sum(changes), 0)::bigint FROM chime.version_log);
COMMENT ON FUNCTION chime.global_version IS 'Rises with every committed change to chime.cron_jobs.';

-- Nested loops are off because a plan cached for a one-row edit would serve a 100,000-row edit too.
CREATE FUNCTION chime.publish_changes() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    editor text := chime.caller();
    written bigint[];
BEGIN
    IF TG_OP = 'INSERT' THEN
        written := ARRAY(SELECT id FROM new_rows);
        INSERT INTO chime.job_log (operation, changed_by, changed_at, ended_slots, id, name, owner)
        SELECT 'insert', editor, n.updated_at, false, n.id, n.name, n.owner FROM new_rows n;
    ELSIF TG_OP = 'UPDATE' THEN
        written := ARRAY(SELECT id FROM new_rows);
        INSERT INTO chime.job_log
        SELECT nextval('chime.change_ids'), 'update', editor,
               CASE WHEN n.version = o.version THEN clock_timestamp() ELSE n.updated_at END,
               n.slots_since <> o.slots_since, o.*
        FROM old_rows o JOIN new_rows n USING (id) WHERE n.version <> o.version OR n IS DISTINCT FROM o;
    ELSIF TG_OP = 'DELETE' THEN
        written := ARRAY(SELECT id FROM old_rows);
        INSERT INTO chime.job_log
        SELECT nextval('chime.change_ids'), 'delete', editor, clock_timestamp(), true, o.* FROM old_rows o;
    ELSE
        written := ARRAY(SELECT id FROM chime.cron_jobs);
        INSERT INTO chime.job_log
        SELECT nextval('chime.change_ids'), 'truncate', editor, clock_timestamp(), true, o.* FROM chime.cron_jobs o;
    END IF;
    IF written = '{}' THEN
        RETURN NULL;
    END IF;
    -- A write that changed nothing leaves the version alone, but nodes still need the row's new fingerprint.
    INSERT INTO chime.version_log (changes, job_ids) VALUES (FOUND::integer, written);
    IF TG_OP IN ('DELETE', 'TRUNCATE') THEN
        INSERT INTO chime.removed_jobs (job_id) SELECT unnest(written) ON CONFLICT DO NOTHING;
    END IF;
    PERFORM pg_notify('chime', concat_ws(' ', 'jobs', array_to_string(written[1:100], ' ')));
    RETURN NULL;
END $$;

CREATE TRIGGER publish_inserts AFTER INSERT ON chime.cron_jobs REFERENCING NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION chime.publish_changes();
CREATE TRIGGER publish_updates AFTER UPDATE ON chime.cron_jobs REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION chime.publish_changes();
CREATE TRIGGER publish_deletes AFTER DELETE ON chime.cron_jobs REFERENCING OLD TABLE AS old_rows
FOR EACH STATEMENT EXECUTE FUNCTION chime.publish_changes();
CREATE TRIGGER publish_truncate BEFORE TRUNCATE ON chime.cron_jobs
FOR EACH STATEMENT EXECUTE FUNCTION chime.publish_changes();
-- ALWAYS, so that session_replication_role = replica does not hide an edit.
ALTER TABLE chime.cron_jobs
    ENABLE ALWAYS TRIGGER publish_inserts, ENABLE ALWAYS TRIGGER publish_updates,
    ENABLE ALWAYS TRIGGER publish_deletes, ENABLE ALWAYS TRIGGER publish_truncate;

CREATE FUNCTION chime.logged_job(entry chime.job_log) RETURNS jsonb
LANGUAGE sql STABLE
RETURN to_jsonb(entry) - '{change_id,operation,changed_by,changed_at,ended_slots}'::text[];

CREATE VIEW chime.job_changes WITH (security_invoker) AS
SELECT l.change_id AS id, l.id AS job_id, l.name AS job_name, l.operation, l.changed_by, l.changed_at,
       CASE WHEN l.operation <> 'insert' THEN chime.logged_job(l) END AS old,
       CASE WHEN l.operation IN ('insert', 'update') THEN coalesce(
           (SELECT chime.logged_job(later) FROM chime.job_log later
            WHERE later.id = l.id AND later.change_id > l.change_id ORDER BY later.change_id LIMIT 1),
           (SELECT to_jsonb(j) FROM chime.cron_jobs j WHERE j.id = l.id)) END AS new
FROM chime.job_log l;
COMMENT ON VIEW chime.job_changes IS 'Who changed which job and when, with the row before (old) and after (new).';

-- The statements committed since a node last looked, found by that look's snapshot.
-- `job_ids` is NULL when some of them were merged, and the node must then read every job.
CREATE FUNCTION chime.changes_since(seen text, OUT snapshot text, OUT changes bigint, OUT job_ids bigint[])
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    next_xid xid8 := pg_snapshot_xmax(seen::pg_snapshot);
    open_xids xid8[] := ARRAY(SELECT pg_snapshot_xip(seen::pg_snapshot));
    current pg_snapshot := pg_current_snapshot();
    entry record;
BEGIN
    snapshot := current;
    changes := 0;
    job_ids := '{}';
    FOR entry IN
        SELECT v.changes, v.job_ids FROM chime.version_log v WHERE v.xid >= next_xid AND v.xid < pg_snapshot_xmax(current)
        UNION ALL
        SELECT v.changes, v.job_ids FROM chime.version_log v WHERE v.xid = ANY (open_xids)
    LOOP
        changes := changes + entry.changes;
        job_ids := CASE WHEN job_ids IS NOT NULL AND entry.job_ids IS NOT NULL THEN job_ids || entry.job_ids END;
    END LOOP;
END $$;

-- Merges old statements into one row with the same sum. Its xid of 0 lies before every snapshot.
CREATE FUNCTION chime.compact_versions() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    horizon timestamptz := now() - interval '2 minutes';
BEGIN
    IF EXISTS (SELECT FROM chime.version_log WHERE logged_at < horizon AND job_ids IS NOT NULL) THEN
        WITH merged AS (
            DELETE FROM chime.version_log
            WHERE id IN (SELECT id FROM chime.version_log WHERE logged_at < horizon FOR UPDATE SKIP LOCKED)
            RETURNING changes)
        INSERT INTO chime.version_log (xid, changes, logged_at)
        SELECT '0', sum(changes), '-infinity' FROM merged HAVING count(*) > 0;
    END IF;
END $$;
