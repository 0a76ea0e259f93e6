-- What each kind accepts in task_data.

CREATE VIEW chime.task_options (kind, key, json_types, meaning) AS VALUES
    ('sql', 'transaction', '{boolean}'::text[], 'True runs the command as one transaction, false statement by statement.'),
    ('sql', 'settings', '{object}', 'Settings for the run''s session, such as {"work_mem": "64MB"}.'),
    ('sql', 'database', '{string}', 'Another database of the same server.'),
    ('sql', 'connection', '{string}', 'A $secret(NAME) that holds a connection string. For admins.');
COMMENT ON VIEW chime.task_options IS 'The keys of cron_jobs.task_data for each kind. Every kind also takes "args", of any type.';

CREATE FUNCTION chime.check_options(job_name text, job_kind text, options jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    given record;
    known text[] := ARRAY(SELECT o.key FROM chime.task_options o WHERE o.kind = job_kind) || 'args'::text;
BEGIN
    FOR given IN
        SELECT e.key, e.value, o.json_types, o.meaning
        FROM jsonb_each(options) e LEFT JOIN chime.task_options o ON o.kind = job_kind AND o.key = e.key
    LOOP
        IF given.json_types IS NULL THEN
            PERFORM chime.refuse(job_name, format('task_data key "%s" is not known for kind %s', left(given.key, 100), job_kind),
                format('%sThe keys are: %s. The job''s own parameters go under "args".',
                       chime.did_you_mean(given.key, known), array_to_string(known, ', ')));
        ELSIF jsonb_typeof(given.value) <> ALL (given.json_types) THEN
            PERFORM chime.refuse(job_name,
                format('task_data key "%s" takes a JSON %s, not the %s %s', given.key, array_to_string(given.json_types, ' or '),
                       jsonb_typeof(given.value), left(given.value::text, 100)),
                given.meaning);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION chime.check_url(job_name text, url text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF url !~* '^(https?://[^\s/]|\$secret\()' THEN
        PERFORM chime.refuse(job_name, format('command "%s" is no HTTP URL', left(url, 100)),
                             'For kind http the command is the URL, starting with https:// or http://.');
    END IF;
END $$;
