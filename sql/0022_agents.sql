-- Agent jobs: each run's transcript, the mails that a retry must not repeat, and the tools that a job may have.

CREATE TABLE chime.transcripts (
    run_id        bigint PRIMARY KEY,
    owner         text,
    model         text NOT NULL,
    turns         integer NOT NULL,
    input_tokens  bigint NOT NULL,
    output_tokens bigint NOT NULL,
    entries       jsonb NOT NULL
);
COMMENT ON TABLE chime.transcripts IS 'One row for each run of an agent job, written as it goes. It is removed with the run.';
COMMENT ON COLUMN chime.transcripts.run_id IS 'The id in chime.runs.';
COMMENT ON COLUMN chime.transcripts.owner IS 'The job''s owner, who may see this transcript.';
COMMENT ON COLUMN chime.transcripts.model IS 'The model''s name.';
COMMENT ON COLUMN chime.transcripts.turns IS 'How many replies the model gave.';
COMMENT ON COLUMN chime.transcripts.input_tokens IS 'Summed over the turns.';
COMMENT ON COLUMN chime.transcripts.output_tokens IS 'Summed over the turns.';
COMMENT ON COLUMN chime.transcripts.entries IS 'An array of {role, tool, text}. The role is instruction, assistant, call, result, error or note.';
ALTER TABLE chime.transcripts ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON chime.transcripts FOR SELECT
USING (owner = (SELECT current_user::text) OR (SELECT chime.reads_all(current_user)));

CREATE TABLE chime.sent_mails (
    run_id          bigint NOT NULL,
    recipient       text NOT NULL,
    digest          text NOT NULL,
    idempotency_key text NOT NULL,
    subject         text NOT NULL,
    sent_at         timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (run_id, recipient, digest)
);
CREATE INDEX sent_mails_by_key ON chime.sent_mails (idempotency_key);
COMMENT ON TABLE chime.sent_mails IS 'Private. The mails that agent jobs sent, so that another attempt at the slot does not repeat them.';

-- A foreign key cannot follow a run from chime.active_runs to chime.runs. That move names only the child
-- table, so it fires neither trigger.
CREATE FUNCTION chime.forget_agent_runs() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        DELETE FROM chime.transcripts t WHERE NOT EXISTS (SELECT FROM chime.runs r WHERE r.id = t.run_id);
        DELETE FROM chime.sent_mails m WHERE NOT EXISTS (SELECT FROM chime.runs r WHERE r.id = m.run_id);
    ELSE
        DELETE FROM chime.transcripts WHERE run_id = ANY (ARRAY(SELECT id FROM gone));
        DELETE FROM chime.sent_mails WHERE run_id = ANY (ARRAY(SELECT id FROM gone));
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER forget_deleted_agent_runs AFTER DELETE ON chime.runs REFERENCING OLD TABLE AS gone
FOR EACH STATEMENT EXECUTE FUNCTION chime.forget_agent_runs();
CREATE TRIGGER forget_truncated_agent_runs AFTER TRUNCATE ON chime.runs
FOR EACH STATEMENT EXECUTE FUNCTION chime.forget_agent_runs();

CREATE TABLE chime.tool_grants (
    id    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    role  text UNIQUE NULLS NOT DISTINCT REFERENCES chime.grants ON DELETE CASCADE,
    tools text[] NOT NULL
);
COMMENT ON TABLE chime.tool_grants IS 'The tools that agent jobs may be given. Change it with chime.allow_tools().';
COMMENT ON COLUMN chime.tool_grants.role IS 'A role whose jobs may list these tools. With NULL: those that MCP, ask and agents may give to an admin''s job.';

-- A list of tools in lower case and without repeats. It raises at one that does not exist.
CREATE FUNCTION chime.tool_names(job_name text, listed text[]) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known text[] := '{sql, sql_write, send_mail, http, time_now, list_jobs, add_job, update_job, toggle_job, delete_job,
                      run_now, list_runs, preview_schedule, why}';
    names text[] := ARRAY(SELECT DISTINCT coalesce(lower(chime.trimmed(t) COLLATE "C"), '') FROM unnest(listed) t ORDER BY 1);
    unknown text := (SELECT n FROM unnest(names) n WHERE n <> ALL (known) AND n !~ '^mcp:[a-z0-9_-]{1,30}$' LIMIT 1);
BEGIN
    IF unknown IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('%sthe tool "%s" is not known', 'job "' || job_name || '": ', left(unknown, 100)),
            HINT = format('%sThe tools are: %s, and mcp:NAME for those of a node''s MCP server.',
                          chime.did_you_mean(unknown, known), array_to_string(known, ', '));
    END IF;
    RETURN names;
END $$;

CREATE FUNCTION chime.allow_tools(tools text[], role text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee text := chime.role_named(role);
BEGIN
    tools := chime.tool_names(NULL, tools);
    IF role IS NOT NULL AND NOT EXISTS (SELECT FROM chime.grants g WHERE g.role = grantee AND 'agent' = ANY (g.kinds)) THEN
        RAISE undefined_object USING MESSAGE = format('role "%s" was not granted the kind agent', left(role, 100)),
            HINT = 'Grant it with chime.grant_access() first. For admins, leave the role out.';
    ELSIF role IS NOT NULL AND tools && '{sql, sql_write}' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('the tools sql and sql_write are for admins, and role "%s" is none', grantee),
            HINT = 'Their logins are the node''s, and would give the role rights that it does not have.';
    END IF;
    INSERT INTO chime.tool_grants (role, tools) VALUES (grantee, allow_tools.tools)
    ON CONFLICT ON CONSTRAINT tool_grants_role_key DO UPDATE SET tools = excluded.tools;
END $$;
COMMENT ON FUNCTION chime.allow_tools IS 'Sets the tools that MCP, ask and agents may give to a job, or those that a role''s agent jobs may list. Replaces the earlier list.';

CREATE FUNCTION chime.allowed_tools(role text DEFAULT NULL) RETURNS text[]
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN ARRAY(SELECT DISTINCT unnest(t.tools) FROM chime.tool_grants t, coalesce(allowed_tools.role, chime.caller()) asked
             WHERE chime.may_read(asked)
               AND CASE WHEN chime.is_admin(asked) THEN t.role IS NULL ELSE t.role IN (SELECT g.role FROM chime.grants_of(asked) g) END
             ORDER BY 1);
COMMENT ON FUNCTION chime.allowed_tools IS 'What chime.allow_tools() set for a role, by default the caller.';

-- The types of the options are checked with those of every kind. A node checks the owner's tools again at each run.
CREATE FUNCTION chime.check_agent_job() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    cap text;
    tools text[];
    lacking text;
BEGIN
    IF (NEW.kind, NEW.task_data, NEW.owner) = (OLD.kind, OLD.task_data, OLD.owner) THEN
        RETURN NULL;
    END IF;
    FOREACH cap IN ARRAY '{max_turns, max_tokens}'::text[] LOOP
        IF jsonb_typeof(NEW.task_data -> cap) = 'number' AND NEW.task_data ->> cap !~ '^[1-9][0-9]{0,8}$' THEN
            PERFORM chime.refuse(NEW.name, format('task_data key "%s" is %s, which is out of range', cap, left(NEW.task_data ->> cap, 100)),
                                 'Give a whole number from 1 to 999999999.');
        END IF;
    END LOOP;
    IF jsonb_typeof(NEW.task_data -> 'tools') = 'array' THEN
        tools := chime.tool_names(NEW.name, ARRAY(SELECT jsonb_array_elements_text(NEW.task_data -> 'tools')));
        IF NOT chime.is_admin(NEW.owner) THEN
            lacking := (SELECT t FROM unnest(tools) t WHERE t <> ALL (chime.allowed_tools(NEW.owner) || 'time_now'::text) LIMIT 1);
        END IF;
        IF lacking IS NOT NULL THEN
            RAISE insufficient_privilege USING HINT = 'An admin allows it with chime.allow_tools().',
                MESSAGE = format('job "%s": role "%s" was not allowed the tool "%s"', NEW.name, NEW.owner, lacking);
        END IF;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER check_agent_job AFTER INSERT OR UPDATE OF kind, task_data, owner ON chime.cron_jobs
FOR EACH ROW WHEN (NEW.kind = 'agent') EXECUTE FUNCTION chime.check_agent_job();
