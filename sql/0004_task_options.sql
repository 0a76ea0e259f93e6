-- What each kind accepts in task_data.

CREATE VIEW chime.task_options (kind, key, json_types, meaning) AS VALUES
    ('agent', 'tools', '{array}'::text[], 'The tools that the model may call, such as ["sql", "send_mail"]. It always has time_now.'),
    ('agent', 'max_turns', '{number}', 'A lower cap than the node''s on the model''s replies in one run.'),
    ('agent', 'max_tokens', '{number}', 'A lower cap than the node''s on the tokens in and out of one run.'),
    ('sql', 'transaction', '{boolean}'::text[], 'True runs the command as one transaction, false statement by statement.'),
    ('sql', 'settings', '{object}', 'Settings for the run''s session, such as {"work_mem": "64MB"}.'),
    ('sql', 'database', '{string}', 'Another database of the same server.'),
    ('http', 'method', '{string}', 'The HTTP method. POST by default.'),
    ('http', 'headers', '{object}', 'Names and values, such as {"Authorization": "Bearer $secret(TOKEN)"}.'),
    ('http', 'body', '{string,object,array}', 'A string is sent as it is, anything else as JSON. By default a POST, PUT or PATCH sends args.'),
    ('http', 'accepted_statuses', '{array,number,string}', 'The statuses that count as success, such as [200, 404] or ["2xx"], the default.'),
    ('http', 'follow_redirects', '{boolean}', 'True by default, unless a 3xx status is accepted.'),
    ('http', 'signing_secret', '{string}', 'A $secret(NAME) that holds a Standard Webhooks key: whsec_ and then base64.'),
    ('shell', 'env', '{object}', 'Environment variables, such as {"PGPASSWORD": "$secret(BACKUP_PASSWORD)"}.'),
    ('shell', 'cwd', '{string}', 'The working directory. By default the node''s.'),
    ('shell', 'stdin', '{string,object,array}', 'Standard input: a string as it is, anything else as JSON.'),
    ('sql', 'connection', '{string}', 'A $secret(NAME) that holds a connection string. For admins.');
COMMENT ON VIEW chime.task_options IS 'The keys of cron_jobs.task_data for each kind. Every kind also takes "args", of any type.';

-- The NAME of each $secret(NAME) in a text, or NULL for one that is malformed.
CREATE FUNCTION chime.secret_names(written text) RETURNS SETOF text
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT m[1] FROM regexp_matches(written COLLATE "C", '\$secret\((?: *([a-z0-9_][a-z0-9_.-]{0,199}) *\))?', 'gi') m;
END;

CREATE FUNCTION chime.broken_reference(place text, written text) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT ARRAY[format('%s has a malformed reference to a secret', place),
                         'Write $secret(NAME), with letters, digits, _, - and . in the name.']
            FROM chime.secret_names(written) name WHERE name IS NULL LIMIT 1);
END $$;

-- What is wrong with a value of the right JSON type, if anything. It never quotes what may be a credential.
CREATE FUNCTION chime.option_problem(kind text, key text, value jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    written text := btrim(value #>> '{}');
BEGIN
    CASE kind || ' ' || key
    WHEN 'sql connection' THEN
        RETURN CASE WHEN written !~* '^\$secret\([^)]*\)$' THEN 'must be a $secret(NAME), so that no password is stored in the table' END;
    WHEN 'sql settings', 'sql database' THEN
        RETURN CASE WHEN written ~* '\$secret\(' THEN 'cannot hold a $secret(), which never expands in SQL'
                    WHEN key = 'settings' THEN (
                        SELECT format('has "%s", whose value is no string, number or boolean', left(e.key, 100))
                        FROM jsonb_each(value) e WHERE jsonb_typeof(e.value) IN ('object', 'array', 'null') LIMIT 1) END;
    WHEN 'http method' THEN
        RETURN CASE WHEN upper(written) NOT IN ('GET', 'HEAD', 'POST', 'PUT', 'PATCH', 'DELETE', 'OPTIONS', 'QUERY', 'PURGE')
                    THEN format('is "%s", which is none of GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS, QUERY and PURGE', left(written, 100)) END;
    WHEN 'http signing_secret' THEN
        RETURN CASE WHEN written !~* '^(\$secret\(|(whsec_)?[a-z0-9+/]+=*$)' THEN 'is neither a $secret(NAME) nor a key' END;
    WHEN 'http accepted_statuses' THEN
        RETURN coalesce(CASE WHEN value = '[]' THEN 'is empty, so no run could succeed' END, (
            SELECT format('has %s, which is no status', left(item::text, 100)) FROM jsonb_array_elements('[]' || value) item
            WHERE item #>> '{}' ~* '^ *[1-5]([0-9][0-9x]|xx) *$' IS NOT TRUE LIMIT 1));
    WHEN 'http headers', 'shell env' THEN
        RETURN (SELECT format('has "%s", %s', left(e.key, 100), problem) FROM jsonb_each(value) e, LATERAL (SELECT CASE
            WHEN jsonb_typeof(e.value) NOT IN ('string', 'number', 'boolean') THEN 'whose value is no string'
            WHEN kind = 'shell' THEN CASE
                WHEN e.key !~ '^[A-Za-z_][A-Za-z0-9_]*$' THEN 'which is no name for a variable'
                WHEN e.key ~ '^CHIME_' THEN 'but pgchime sets the CHIME_ variables itself' END
            WHEN btrim(e.key) !~ '^[A-Za-z0-9!#$%&''*+.^_`|~-]+$' THEN 'which is no name for a header'
            WHEN btrim(e.key) ~* '^(chime-.*|idempotency-key|content-length|transfer-encoding)$' THEN 'which pgchime sets itself'
            WHEN chime.trimmed(e.value #>> '{}') ~ '[\x01-\x08\x0a-\x1f\x7f]' THEN 'whose value has a line break or another control character'
            END AS problem) p WHERE problem IS NOT NULL LIMIT 1);
    ELSE
        RETURN NULL;
    END CASE;
END $$;

CREATE FUNCTION chime.broken_option(job_kind text, options jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    given record;
    problem text;
    known text[];
    -- What other tools call the same thing, which no count of edits would find.
    synonyms jsonb := '{"status": "accepted_statuses", "statuses": "accepted_statuses", "expected_status": "accepted_statuses",
                        "data": "body", "json": "body", "payload": "body", "secret": "signing_secret", "db": "database",
                        "environment": "env", "dir": "cwd", "workdir": "cwd", "working_directory": "cwd", "input": "stdin"}';
BEGIN
    FOR given IN
        SELECT e.key, e.value, o.json_types, o.meaning
        FROM jsonb_each(options) e LEFT JOIN chime.task_options o ON o.kind = job_kind AND o.key = e.key
    LOOP
        IF given.json_types IS NULL THEN
            known := ARRAY(SELECT o.key FROM chime.task_options o WHERE o.kind = job_kind) || 'args'::text;
            RETURN ARRAY[format('task_data key "%s" is not known for kind %s', left(given.key, 100), job_kind),
                format('%sThe keys are: %s. The job''s own parameters go under "args".',
                       chime.did_you_mean(coalesce(synonyms ->> lower(given.key), given.key), known), array_to_string(known, ', '))];
        ELSIF jsonb_typeof(given.value) <> ALL (given.json_types) THEN
            RETURN ARRAY[format('task_data key "%s" takes a JSON %s, not %s', given.key, array_to_string(given.json_types, ' or '),
                                CASE WHEN given.value = 'null' THEN 'null: leave the key out to unset it'
                                     ELSE format('the %s %s', jsonb_typeof(given.value), left(given.value::text, 100)) END),
                         given.meaning];
        END IF;
        problem := chime.option_problem(job_kind, given.key, given.value);
        IF problem IS NOT NULL THEN
            RETURN ARRAY[format('task_data key "%s" %s', given.key, problem), given.meaning];
        END IF;
    END LOOP;
    RETURN CASE WHEN options::text ~* '\$secret\(' THEN chime.broken_reference('task_data', options::text) END;
END $$;

CREATE FUNCTION chime.broken_url(url text) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Without a user name and password, since nodes log the message.
    shown text := left(regexp_replace(url, '//[^/?#]*@', '//'), 100);
BEGIN
    RETURN CASE
        WHEN url !~* '^(https?://[^\s/]|\$secret\()' THEN
            ARRAY[format('command "%s" is no HTTP URL', shown), 'For kind http the command is the URL, starting with https:// or http://.']
        WHEN url ~ '[\x01-\x1f]' OR octet_length(url) > 32768 THEN
            ARRAY[format('command "%s" has a line break or more than 32 KiB', shown),
                  'For kind http the command is the URL alone. Headers and the body go in task_data.']
        WHEN url ~* '\$secret\(' THEN chime.broken_reference('command', url)
        WHEN url !~* ('^https?://(?:[^/?#]*@)?(?:\[[0-9a-f:.]+\]|[^\s/?#@:]+)'
                      '(?::0*(?:[0-9]{0,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(?:[/?#\\]|$)') THEN
            ARRAY[format('command "%s" has no valid host and port', shown), 'A host has no spaces, and a port is a number up to 65535.']
    END;
END $$;

-- The first rule that a row breaks, as {message, hint}, or NULL. Nodes ask, for a row may have been written with triggers off.
CREATE FUNCTION chime.broken_rule(j chime.cron_jobs) RETURNS text[]
LANGUAGE sql STABLE
RETURN coalesce(chime.broken_column(j),
                CASE WHEN j.task_data - 'args' <> '{}' THEN chime.broken_option(j.kind, j.task_data - 'args') END,
                CASE WHEN j.kind = 'http' THEN chime.broken_url(j.command) END);
