-- What agent jobs leave behind: each run's transcript, and the mails that a retry must not repeat.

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
