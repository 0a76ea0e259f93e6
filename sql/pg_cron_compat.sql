
-- pg_cron's functions and tables, on top of chime.cron_jobs. It can be run again. Everything here has its
-- caller's rights, so a role can do no more through it than chime.grant_access() allows.

SET search_path = pg_catalog, pg_temp;

DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_extension WHERE extname = 'pg_cron') THEN
        RAISE duplicate_schema USING MESSAGE = 'the pg_cron extension is installed in this database, and has the schema cron',
            HINT = 'Move its jobs with `pgchime import pg-cron --apply`, then run DROP EXTENSION pg_cron.';
    ELSIF pg_catalog.to_regnamespace('cron') IS NULL THEN
        CREATE SCHEMA cron;
    END IF;
END $$;
COMMENT ON SCHEMA cron IS 'Stands in for pg_cron. The jobs are rows of chime.cron_jobs.';
GRANT USAGE ON SCHEMA cron TO PUBLIC;

-- A view of one table, so DELETE works. UPDATE has a trigger below.
CREATE OR REPLACE VIEW cron.job WITH (security_invoker) AS
SELECT id AS jobid, cron_expr AS schedule, command, 'localhost'::text AS nodename,
       pg_catalog.current_setting('port')::integer AS nodeport,
       coalesce(task_data ->> 'database', pg_catalog.current_database()) AS database,
       owner AS username, enabled AS active, nullif(name, 'job-' || id) AS jobname
FROM chime.cron_jobs WHERE kind = 'sql' AND cron_expr IS NOT NULL AND deleted_at IS NULL;
GRANT SELECT, UPDATE, DELETE ON cron.job TO PUBLIC;

CREATE OR REPLACE VIEW cron.job_run_details WITH (security_invoker) AS
SELECT r.job_id AS jobid, r.id AS runid, NULL::integer AS job_pid,
       coalesce(j.task_data ->> 'database', pg_catalog.current_database()) AS database, r.owner AS username, j.command,
       CASE WHEN r.status IN ('running', 'succeeded') THEN r.status ELSE 'failed' END AS status,
       coalesce('ERROR:  ' || r.error, r.output) AS return_message, r.started_at AS start_time, r.finished_at AS end_time
FROM chime.runs r LEFT JOIN chime.cron_jobs j ON j.id = r.job_id
WHERE r.started_at IS NOT NULL AND (j.id IS NULL OR j.kind = 'sql');
GRANT SELECT, DELETE ON cron.job_run_details TO PUBLIC;

-- Many installations purge this table with a job. Here a deleted run would show as a gap, and be repaired.
CREATE OR REPLACE RULE leave_pruning_to_nodes AS ON DELETE TO cron.job_run_details DO INSTEAD NOTHING;

-- pg_cron ignores what follows the fifth field, where pgchime would take the first for seconds.
CREATE OR REPLACE FUNCTION cron.five_fields(schedule text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fields text := substring(schedule FROM '^\s*([0-9*]\S*(?:\s+\S+){4})\s+\S');
BEGIN
    IF fields IS NOT NULL THEN
        RAISE WARNING 'schedule "%" is read as "%", as pg_cron reads it', schedule, fields
            USING HINT = 'For a field of seconds, use chime.schedule().';
    ELSIF schedule !~ '\S' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'invalid schedule: it is empty';
    END IF;
    RETURN coalesce(fields, schedule);
END $$;

-- task_data with this database, which the role must be able to reach.
CREATE OR REPLACE FUNCTION cron.with_database(task_data jsonb, database text, username text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT has_database_privilege(username, database, 'CONNECT') THEN
        RAISE insufficient_privilege USING MESSAGE = format('role "%s" may not connect to database "%s"', username, database);
    END IF;
    RETURN CASE WHEN database <> current_database() THEN task_data || jsonb_build_object('database', database)
                ELSE task_data - 'database' END;
END $$;

-- As in pg_cron, repeating a name replaces its schedule, command and database, and leaves `active` alone.
CREATE OR REPLACE FUNCTION cron.put_job(job_name text, schedule text, command text, database text, username text, active boolean)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    job_owner text := coalesce(username, current_user);
    job_id bigint;
BEGIN
    IF schedule IS NULL OR command IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = format('%s can not be NULL', CASE WHEN schedule IS NULL THEN 'schedule' ELSE 'command' END);
    END IF;
    INSERT INTO chime.cron_jobs AS j (name, cron_expr, command, task_data, owner, enabled, timezone)
    VALUES (job_name, cron.five_fields(schedule), command, cron.with_database('{}', database, job_owner), job_owner, active,
            current_setting('cron.timezone', true))
    ON CONFLICT (name) DO UPDATE SET
        cron_expr = excluded.cron_expr, every = NULL, run_at = NULL, command = excluded.command,
        task_data = j.task_data - 'database' || excluded.task_data,
        enabled = CASE WHEN j.deleted_at IS NULL THEN j.enabled ELSE excluded.enabled END, deleted_at = NULL
    WHERE (j.owner, j.kind) = (excluded.owner, 'sql')
    RETURNING j.id INTO job_id;
    IF job_id IS NULL THEN
        RAISE unique_violation USING MESSAGE = format('job "%s" exists, with another owner or kind', job_name),
            HINT = 'Unlike pg_cron''s, these names are unique across roles. Choose another.';
    END IF;
    RETURN job_id;
END $$;

CREATE OR REPLACE FUNCTION cron.schedule_in_database(
    job_name text, schedule text, command text, database text, username text DEFAULT NULL, active boolean DEFAULT true)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF job_name IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'job_name can not be NULL';
    END IF;
    RETURN cron.put_job(job_name, schedule, command, database, username, active);
END $$;

CREATE OR REPLACE FUNCTION cron.schedule(job_name text, schedule text, command text) RETURNS bigint
LANGUAGE sql RETURN cron.schedule_in_database(job_name, schedule, command, NULL);

CREATE OR REPLACE FUNCTION cron.schedule(schedule text, command text) RETURNS bigint
LANGUAGE sql STRICT RETURN cron.put_job(NULL, schedule, command, NULL, NULL, true);

CREATE OR REPLACE FUNCTION cron.alter_job(
    job_id bigint, schedule text DEFAULT NULL, command text DEFAULT NULL, database text DEFAULT NULL, username text DEFAULT NULL,
    active boolean DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF num_nonnulls(schedule, command, database, username, active) = 0 THEN
        RAISE EXCEPTION 'no updates specified' USING HINT = 'Give a schedule, command, database, username or active.';
    END IF;
    UPDATE chime.cron_jobs j
    SET cron_expr = coalesce(cron.five_fields(schedule), j.cron_expr), command = coalesce(alter_job.command, j.command),
        task_data = cron.with_database(j.task_data, coalesce(database, j.task_data ->> 'database'), coalesce(username, j.owner)),
        owner = coalesce(username, j.owner), enabled = coalesce(active, j.enabled)
    WHERE j.id = job_id AND EXISTS (SELECT FROM cron.job known WHERE known.jobid = job_id);
    IF NOT FOUND THEN
        RAISE EXCEPTION 'Job % does not exist or you don''t own it', job_id;
    END IF;
END $$;

-- Scripts from before cron.schedule_in_database set the database this way, and many set nodename to ''.
CREATE OR REPLACE FUNCTION cron.update_job() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (NEW.jobid, NEW.nodeport) IS DISTINCT FROM (OLD.jobid, OLD.nodeport) OR NEW.nodename !~ '^(localhost|127[.]0[.]0[.]1|::1|/.*|)$' THEN
        RAISE feature_not_supported USING MESSAGE = format('job %s cannot get another jobid or server through cron.job', OLD.jobid),
            HINT = 'For another server, set "connection" in the task_data of its row in chime.cron_jobs.';
    END IF;
    -- An unchanged schedule may be one of ours, with a field of seconds.
    PERFORM cron.alter_job(OLD.jobid, nullif(NEW.schedule, OLD.schedule), NEW.command, nullif(NEW.database, OLD.database),
                           NEW.username, NEW.active);
    IF NEW.jobname IS DISTINCT FROM OLD.jobname THEN
        UPDATE chime.cron_jobs SET name = coalesce(NEW.jobname, 'job-' || id) WHERE id = OLD.jobid;
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER update_job INSTEAD OF UPDATE ON cron.job FOR EACH ROW EXECUTE FUNCTION cron.update_job();

CREATE OR REPLACE FUNCTION cron.unschedule(job_id bigint) RETURNS boolean
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM cron.job WHERE jobid = job_id;
    IF NOT FOUND THEN
        RAISE internal_error USING MESSAGE = format('could not find valid entry for job %s', job_id);
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION cron.unschedule(job_name text) RETURNS boolean
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM cron.job WHERE jobname = chime.trimmed(job_name) AND username = current_user;
    IF NOT FOUND THEN
        RAISE internal_error USING MESSAGE = format('could not find valid entry for job %L', job_name);
    END IF;
    RETURN true;
END $$;

GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA cron TO PUBLIC;
RESET search_path;
