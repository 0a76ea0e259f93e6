-- What a write to chime.cron_jobs tidies, stamps and refuses.

-- Table editors write an empty string for NULL, and pasted text brings spaces and line ends.
CREATE FUNCTION chime.trimmed(value text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN nullif(btrim(value, E' \t\r\n'), '');

-- Forms write a time back with its fraction of a second cut, which is no edit.
CREATE FUNCTION chime.unless_cut(written timestamptz, stored timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN written IN (date_trunc('second', stored), date_trunc('milliseconds', stored))
            THEN stored ELSE written END;

-- These two are PL/pgSQL so that they are not inlined: each statement would set up every rule's message.
CREATE FUNCTION chime.not_one_of(column_name text, value text, allowed text[]) RETURNS text[]
LANGUAGE plpgsql STABLE COST 1 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY[format('%s "%s" is not known', column_name, left(value, 100)),
                 format('%sUse one of: %s.', chime.did_you_mean(value, allowed), array_to_string(allowed, ', '))];
END $$;

CREATE FUNCTION chime.out_of_range(column_name text, value anyelement, allowed text) RETURNS text[]
LANGUAGE plpgsql STABLE COST 1 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY[format('%s %s is out of range', column_name, value), format('Set %s to %s.', column_name, allowed)];
END $$;

-- The first rule for a column that a row breaks, as {message, hint}, or NULL. It is one expression, so that it
-- is cheap for each row of a large write.
CREATE FUNCTION chime.broken_column(j chime.cron_jobs) RETURNS text[]
LANGUAGE sql STABLE
RETURN CASE
    WHEN j.command IS NULL THEN
        ARRAY['command is empty', 'Give the SQL, URL, command line, handler name or instruction to run.']
    WHEN octet_length(j.command) > 1048576 THEN
        ARRAY[format('command has %s bytes, above the limit of 1 MiB', octet_length(j.command)),
              'Move the work into a function or script, and call that.']
    WHEN length(j.name) > 200 THEN
        ARRAY[format('name has %s characters, above the limit of 200', length(j.name)), 'Put the long text in description.']
    WHEN j.kind NOT IN ('sql', 'http', 'shell', 'handler', 'agent') THEN
        chime.not_one_of('kind', j.kind, '{sql,http,shell,handler,agent}')
    WHEN j.on_crash NOT IN ('retry', 'fail') THEN chime.not_one_of('on_crash', j.on_crash, '{retry,fail}')
    WHEN j.overlap NOT IN ('queue', 'skip', 'replace') THEN chime.not_one_of('overlap', j.overlap, '{queue,skip,replace}')
    WHEN j.catch_up NOT IN ('latest', 'all') THEN chime.not_one_of('catch_up', j.catch_up, '{latest,all}')
    WHEN j.on_change NOT IN ('finish', 'cancel') THEN chime.not_one_of('on_change', j.on_change, '{finish,cancel}')
    WHEN j.catch_up = 'all' AND j.overlap <> 'queue' THEN
        ARRAY[format('catch_up "all" conflicts with overlap "%s"', j.overlap),
              'To run every slot, slots must wait for each other. Set overlap to queue, or catch_up to latest.']
    WHEN num_nonnulls(j.cron_expr, j.every, j.run_at) > 1 THEN
        ARRAY[format('it has more than one schedule (%s)', concat_ws(', ', 'cron_expr "' || j.cron_expr || '"',
                     'every ' || j.every::text, 'run_at ' || j.run_at::text)),
              'Keep one of cron_expr, every and run_at, and set the others to NULL.']
    WHEN date_part('month', j.every) <> 0 OR date_part('year', j.every) <> 0 THEN
        ARRAY[format('every "%s" counts months, which have no fixed length', j.every),
              'Use cron_expr, such as ''0 0 1 * *'' for the first of each month, or give a number of days.']
    WHEN j.every NOT BETWEEN '100 ms' AND '100 years' THEN
        chime.out_of_range('every', j.every, 'at least 100 ms and at most 100 years')
    WHEN j.run_at NOT BETWEEN '0001-01-01Z' AND '9999-01-01Z' THEN
        chime.out_of_range('run_at', j.run_at, 'a time in the years 1 to 9998')
    WHEN j.starts_at NOT BETWEEN '0001-01-01Z' AND '9999-01-01Z' THEN
        chime.out_of_range('starts_at', j.starts_at, 'a time in the years 1 to 9998, or to NULL')
    WHEN j.ends_at <= j.starts_at THEN
        ARRAY[format('ends_at %s is not after starts_at %s', j.ends_at, j.starts_at),
              'Slots lie from starts_at up to ends_at. Move one of them, or set it to NULL.']
    WHEN j.run_at < j.starts_at OR j.run_at >= j.ends_at THEN
        ARRAY[format('run_at %s is outside starts_at and ends_at, so it would never run', j.run_at),
              'Move run_at, or set starts_at and ends_at to NULL.']
    WHEN j.timeout NOT BETWEEN '1 ms' AND '100 years' THEN
        chime.out_of_range('timeout', j.timeout, 'between 1 ms and 100 years, or to NULL for none')
    WHEN j.max_attempts < 1 THEN chime.out_of_range('max_attempts', j.max_attempts, '1 or more; 1 means no retry')
    WHEN j.retry_backoff NOT BETWEEN '0' AND '1 hour' THEN
        chime.out_of_range('retry_backoff', j.retry_backoff, 'between 0 and 1 hour')
    WHEN j.max_instances < 1 THEN chime.out_of_range('max_instances', j.max_instances, '1 or more')
    WHEN j.misfire_grace NOT BETWEEN '1 ms' AND '100 years' THEN
        chime.out_of_range('misfire_grace', j.misfire_grace, 'between 1 ms and 100 years, or to NULL for no limit')
    WHEN j.jitter NOT BETWEEN '0' AND '100 years' THEN chime.out_of_range('jitter', j.jitter, 'between 0 and 100 years')
    WHEN j.shards NOT BETWEEN 1 AND 10000 THEN chime.out_of_range('shards', j.shards, 'between 1 and 10000')
    WHEN j.repair_window NOT BETWEEN '1 ms' AND '100 years' THEN
        chime.out_of_range('repair_window', j.repair_window, 'between 1 ms and 100 years, or to NULL for no repair')
    WHEN j.suspend_after < 1 THEN chime.out_of_range('suspend_after', j.suspend_after, '1 or more, or to NULL for never')
    WHEN j.suspend_for NOT BETWEEN '1 ms' AND '100 years' THEN
        chime.out_of_range('suspend_for', j.suspend_for, 'between 1 ms and 100 years')
    WHEN j.delete_after NOT BETWEEN '0' AND '100 years' THEN
        chime.out_of_range('delete_after', j.delete_after, 'between 0 and 100 years, or to NULL for never')
    WHEN j.delete_after IS NOT NULL AND j.run_at IS NULL THEN
        ARRAY[format('delete_after %s is set on a job that is no one-shot', j.delete_after),
              'Only a job with run_at finishes. Set delete_after to NULL.']
    WHEN jsonb_typeof(j.task_data) <> 'object' THEN
        ARRAY[format('task_data %s is no JSON object', left(j.task_data::text, 100)),
              'Write an object. The job''s own parameters go under "args": {"args": ...}.']
END;

-- A generated name may be taken, as by a job that was exported from another database.
CREATE FUNCTION chime.free_name(wanted text) RETURNS text
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
BEGIN
    RETURN CASE WHEN EXISTS (SELECT FROM chime.cron_jobs WHERE name = wanted) THEN chime.free_name(wanted || '-2') ELSE wanted END;
END $$;

CREATE FUNCTION chime.prepare_job() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stamp timestamptz := clock_timestamp();
    broken text[];
BEGIN
    IF TG_OP = 'UPDATE' THEN
        IF NEW.id IS DISTINCT FROM OLD.id THEN
            PERFORM chime.refuse(OLD.name, format('id %s cannot become %s', OLD.id, NEW.id),
                                 'History refers to a job by its id. Insert a new row instead.');
        ELSIF NEW.version < OLD.version THEN
            RAISE object_not_in_prerequisite_state USING COLUMN = 'version',
                MESSAGE = format('job "%s": version %s is stale, the job is at version %s', OLD.name, NEW.version, OLD.version),
                HINT = 'The job was changed after you read it. Read it again and repeat your edit.';
        END IF;
    END IF;

    -- Most rows are tidy already, and one test costs far less than an assignment for each column.
    IF (NEW.name = chime.trimmed(NEW.name) AND NEW.description IS DISTINCT FROM ''
        AND NEW.cron_expr IS NOT DISTINCT FROM chime.trimmed(NEW.cron_expr)
        AND NEW.kind = 'sql' AND chime.trimmed(NEW.command) IS NOT NULL AND NEW.task_data <> 'null'
        AND (NEW.on_crash, NEW.overlap, NEW.catch_up, NEW.on_change) = ('retry', 'queue', 'latest', 'finish')
        AND NEW.owner = chime.trimmed(NEW.owner)
        AND num_nonnulls(NEW.concurrency_group, NEW.run_on, NEW.starts_at, NEW.ends_at) = 0
        AND num_nulls(NEW.id, NEW.enabled, NEW.max_attempts, NEW.retry_backoff, NEW.max_instances, NEW.jitter, NEW.shards,
                      NEW.suspend_for, NEW.version, NEW.created_at) = 0) IS NOT TRUE
    THEN
        NEW.id := coalesce(NEW.id, nextval('chime.cron_jobs_id_seq'));
        NEW.name := coalesce(chime.trimmed(NEW.name), OLD.name, chime.free_name('job-' || NEW.id));
        NEW.description := nullif(NEW.description, '');
        NEW.cron_expr := chime.trimmed(NEW.cron_expr);
        NEW.starts_at := nullif(NEW.starts_at, '-infinity');
        NEW.ends_at := nullif(NEW.ends_at, 'infinity');
        NEW.enabled := coalesce(NEW.enabled, OLD.enabled, true);
        NEW.kind := coalesce(lower(chime.trimmed(NEW.kind)), 'sql');
        NEW.command := CASE WHEN NEW.kind IN ('http', 'handler') OR chime.trimmed(NEW.command) IS NULL
                            THEN chime.trimmed(NEW.command) ELSE NEW.command END;
        NEW.task_data := coalesce(nullif(NEW.task_data, 'null'), '{}');
        NEW.max_attempts := coalesce(NEW.max_attempts, 1);
        NEW.retry_backoff := coalesce(NEW.retry_backoff, '10 seconds');
        NEW.on_crash := coalesce(lower(chime.trimmed(NEW.on_crash)), 'retry');
        NEW.max_instances := coalesce(NEW.max_instances, 1);
        NEW.overlap := coalesce(lower(chime.trimmed(NEW.overlap)), 'queue');
        NEW.catch_up := coalesce(lower(chime.trimmed(NEW.catch_up)), 'latest');
        NEW.jitter := coalesce(NEW.jitter, '0');
        NEW.on_change := coalesce(lower(chime.trimmed(NEW.on_change)), 'finish');
        NEW.shards := coalesce(NEW.shards, 1);
        NEW.concurrency_group := chime.trimmed(NEW.concurrency_group);
        NEW.run_on := lower(chime.trimmed(NEW.run_on));
        NEW.suspend_for := coalesce(NEW.suspend_for, '5 minutes');
        NEW.owner := coalesce(chime.trimmed(NEW.owner), OLD.owner, chime.caller());
        NEW.version := coalesce(NEW.version, 1);
        NEW.created_at := coalesce(NEW.created_at, stamp);
    END IF;
    IF NEW.timezone IS DISTINCT FROM OLD.timezone THEN
        NEW.timezone := CASE WHEN chime.trimmed(NEW.timezone) IS NOT NULL
                             THEN chime.canonical_zone(NEW.name, chime.trimmed(NEW.timezone)) END;
    END IF;

    IF TG_OP = 'INSERT' THEN
        IF NEW.created_at >= statement_timestamp() THEN
            NEW.created_at := stamp;
        END IF;
        NEW.schedule_set_at := stamp;
        NEW.slots_since := stamp;
    ELSE
        IF num_nonnulls(OLD.run_at, OLD.starts_at, OLD.ends_at, OLD.deleted_at) > 0 THEN
            NEW.run_at := chime.unless_cut(NEW.run_at, OLD.run_at);
            NEW.starts_at := chime.unless_cut(NEW.starts_at, OLD.starts_at);
            NEW.ends_at := chime.unless_cut(NEW.ends_at, OLD.ends_at);
            NEW.deleted_at := chime.unless_cut(NEW.deleted_at, OLD.deleted_at);
        END IF;
        NEW.version := OLD.version;
        NEW.created_at := OLD.created_at;
        NEW.updated_at := OLD.updated_at;
        NEW.schedule_set_at := OLD.schedule_set_at;
        NEW.slots_since := OLD.slots_since;
        IF NEW IS NOT DISTINCT FROM OLD THEN
            RETURN NEW;
        END IF;
        NEW.version := OLD.version + 1;
        IF (NEW.cron_expr, NEW.every, NEW.run_at) IS DISTINCT FROM (OLD.cron_expr, OLD.every, OLD.run_at) THEN
            NEW.schedule_set_at := stamp;
            NEW.slots_since := stamp;
        ELSIF (NEW.timezone, NEW.starts_at, NEW.ends_at, NEW.enabled, NEW.deleted_at IS NULL) IS DISTINCT FROM
              (OLD.timezone, OLD.starts_at, OLD.ends_at, OLD.enabled, OLD.deleted_at IS NULL) THEN
            NEW.slots_since := stamp;
        END IF;
    END IF;
    NEW.updated_at := stamp;
    -- `starts_at = now()` asks for a slot at once, though now() is a little older than this row.
    IF NEW.starts_at BETWEEN now() AND stamp AND NEW.slots_since = stamp THEN
        NEW.slots_since := NEW.starts_at - interval '1 microsecond';
    END IF;

    broken := chime.broken_column(NEW);
    -- A row that got in with triggers off can still be paused or deleted.
    IF broken IS NOT NULL AND (TG_OP = 'INSERT' OR broken IS DISTINCT FROM chime.broken_column(OLD)) THEN
        PERFORM chime.refuse(NEW.name, broken[1], broken[2]);
    END IF;
    RETURN NEW;
END $$;

CREATE TRIGGER prepare_job BEFORE INSERT OR UPDATE ON chime.cron_jobs
FOR EACH ROW EXECUTE FUNCTION chime.prepare_job();

CREATE FUNCTION chime.check_group(job_name text, group_name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM chime.concurrency_groups g WHERE g.name = group_name) THEN
        PERFORM chime.refuse(job_name, format('concurrency_group "%s" does not exist', group_name),
            format('%sCreate it with SELECT chime.set_group(%L, 1).',
                   chime.did_you_mean(group_name, ARRAY(SELECT name FROM chime.concurrency_groups LIMIT 1000)), group_name));
    END IF;
END $$;

-- The costly checks, made once for each distinct value that a statement wrote.
CREATE FUNCTION chime.check_jobs() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    edits refcursor;
    edit record;
    broken text[];
    hint text;
BEGIN
    -- Each row is one job that stands for all that need the same checks; a value that did not change is NULL.
    IF TG_OP = 'INSERT' THEN
        -- Rows that bring their own ids, as from an exported file, must not fail later inserts. Counting never
        -- reaches a huge id, and moving there would use up the sequence.
        PERFORM setval('chime.cron_jobs_id_seq', max(n.id)) FROM new_rows n WHERE n.id < 1000000000000000
        HAVING max(n.id) > coalesce(pg_sequence_last_value('chime.cron_jobs_id_seq'), 0);
        OPEN edits FOR
        SELECT min(n.name) AS name, n.cron_expr, n.timezone, n.concurrency_group, n.kind, n.task_data - 'args' AS options,
               CASE WHEN n.kind = 'http' THEN n.command END AS url,
               max(pg_column_size(n.task_data || '{}')) AS data_bytes,
               min(n.name) FILTER (WHERE n.run_at < clock_timestamp() - interval '1 minute') AS past_job,
               min(n.name) FILTER (WHERE n.ends_at < clock_timestamp() - interval '1 minute' AND n.run_at IS NULL) AS ended_job,
               NULL::text AS deleted_job
        FROM new_rows n GROUP BY 2, 3, 4, 5, 6, 7;
    ELSE
        OPEN edits FOR
        SELECT min(n.name) AS name,
               CASE WHEN (n.cron_expr, n.timezone) IS DISTINCT FROM (o.cron_expr, o.timezone) THEN n.cron_expr END AS cron_expr,
               n.timezone, nullif(n.concurrency_group, o.concurrency_group) AS concurrency_group, n.kind,
               CASE WHEN (n.kind, n.task_data) <> (o.kind, o.task_data) THEN n.task_data - 'args' END AS options,
               CASE WHEN n.kind = 'http' AND (n.kind, n.command) <> (o.kind, o.command) THEN n.command END AS url,
               max(pg_column_size(n.task_data || '{}')) FILTER (WHERE n.task_data <> o.task_data) AS data_bytes,
               min(n.name) FILTER (WHERE nullif(n.run_at, o.run_at) < clock_timestamp() - interval '1 minute') AS past_job,
               min(n.name) FILTER (WHERE n.ends_at < clock_timestamp() - interval '1 minute' AND n.run_at IS NULL
                                     AND (n.cron_expr, n.every, n.ends_at) IS DISTINCT FROM (o.cron_expr, o.every, o.ends_at)) AS ended_job,
               min(n.name) FILTER (WHERE n.deleted_at IS NOT NULL AND o.deleted_at IS NOT NULL) AS deleted_job
        FROM new_rows n JOIN old_rows o USING (id) WHERE n.version <> o.version GROUP BY 2, 3, 4, 5, 6, 7;
    END IF;
    LOOP
        FETCH edits INTO edit;
        EXIT WHEN NOT FOUND;
        IF edit.cron_expr IS NOT NULL THEN
            PERFORM chime.check_cron_expr(edit.name, edit.cron_expr, edit.timezone);
        END IF;
        IF edit.concurrency_group IS NOT NULL THEN
            PERFORM chime.check_group(edit.name, edit.concurrency_group);
        END IF;
        IF edit.data_bytes > 1048576 THEN
            PERFORM chime.refuse(edit.name, format('task_data has %s bytes, above the limit of 1 MiB', edit.data_bytes),
                                 'Keep the data in a table of your own, and pass its key in "args".');
        END IF;
        broken := coalesce(CASE WHEN edit.options <> '{}' THEN chime.broken_option(edit.kind, edit.options) END,
                           CASE WHEN edit.url IS NOT NULL THEN chime.broken_url(edit.url) END);
        IF broken IS NOT NULL THEN
            PERFORM chime.refuse(edit.name, broken[1], broken[2]);
        END IF;
        IF edit.past_job IS NOT NULL THEN
            RAISE WARNING 'job "%": run_at is more than a minute in the past, so the job runs now', edit.past_job
                USING HINT = 'If you meant a later time, check the date and the offset.';
        END IF;
        IF edit.ended_job IS NOT NULL THEN
            RAISE WARNING 'job "%": ends_at is in the past, so the job has no slot left', edit.ended_job
                USING HINT = 'If it should run, set ends_at to a later time, or to NULL.';
        END IF;
        IF edit.deleted_job IS NOT NULL THEN
            RAISE WARNING 'job "%" is deleted, so this edit does not make it run', edit.deleted_job
                USING HINT = 'Set deleted_at to NULL to restore it.';
        END IF;
    END LOOP;
    CLOSE edits;
    RETURN NULL;
EXCEPTION WHEN invalid_parameter_value THEN
    -- Raised anew, or psql would bury the message under the source of every function on the way.
    GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
    RAISE invalid_parameter_value USING MESSAGE = SQLERRM, HINT = hint;
END $$;

CREATE TRIGGER check_inserts AFTER INSERT ON chime.cron_jobs REFERENCING NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION chime.check_jobs();
CREATE TRIGGER check_updates AFTER UPDATE ON chime.cron_jobs REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION chime.check_jobs();
