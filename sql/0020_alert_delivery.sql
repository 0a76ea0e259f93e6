-- Alerts that were raised, and their delivery.

CREATE TABLE chime.alert_log (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key             uuid NOT NULL DEFAULT gen_random_uuid(),
    channel         text NOT NULL,
    rule_id         bigint,
    job_id          bigint,
    job_name        text,
    run_id          bigint,
    event           text NOT NULL,
    condition       text,
    summary         text NOT NULL,
    detail          text,
    created_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    attempts        integer NOT NULL DEFAULT 0,
    attempted_at    timestamptz,
    next_attempt_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The node that is sending it. Others leave it alone until next_attempt_at, or that node's end.
    node_id         bigint,
    delivered_at    timestamptz,
    error           text
);
CREATE INDEX alert_log_waiting ON chime.alert_log (channel, id) WHERE delivered_at IS NULL;
CREATE INDEX alert_log_delivered ON chime.alert_log (delivered_at) WHERE delivered_at IS NOT NULL;
COMMENT ON TABLE chime.alert_log IS 'Private. Read chime.alerts.';

CREATE VIEW chime.alerts WITH (security_invoker) AS
SELECT id, created_at, event, condition, job_name, summary, detail, channel,
       CASE WHEN delivered_at IS NOT NULL THEN 'delivered' WHEN error IS NOT NULL THEN 'retrying' ELSE 'pending' END AS status,
       attempts, CASE WHEN delivered_at IS NULL THEN next_attempt_at END AS next_attempt_at, delivered_at, error,
       rule_id, job_id, run_id, key
FROM chime.alert_log;
COMMENT ON VIEW chime.alerts IS 'Every alert that waits, with why, and those delivered in the last 30 days.';

CREATE FUNCTION chime.test_alert(channel text) RETURNS bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    INSERT INTO chime.alert_log (channel, event, summary)
    VALUES (chime.alert_channel(test_alert.channel), 'test', 'this is a test alert') RETURNING id;
END;
COMMENT ON FUNCTION chime.test_alert IS 'Queues a test message for a channel. Returns its id in chime.alerts.';

-- One node at a time raises alerts and one claims them, for one statement, and never a node of another environment.
CREATE FUNCTION chime.take_alerting_turn(node bigint, to_claim boolean DEFAULT false) RETURNS boolean
LANGUAGE sql
RETURN CASE WHEN chime.act_as(node) THEN pg_try_advisory_xact_lock(chime.tag_class('alerts'), to_claim::integer) ELSE false END;

-- Claims the next message of each channel. Only a channel's oldest alerts go, so a recovery never overtakes its
-- alert. People get up to 50 in one message. `busy` lists the channels that this node is still sending to.
CREATE FUNCTION chime.claim_alerts(node bigint, can_mail boolean, busy text[])
RETURNS TABLE (channel text, kind text, target text, addresses text[], headers jsonb, alerts jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET timezone = 'UTC' AS $$
#variable_conflict use_column
DECLARE
    due record;
BEGIN
    IF NOT EXISTS (SELECT FROM chime.alert_log WHERE delivered_at IS NULL) OR NOT chime.take_alerting_turn(node, to_claim => true) THEN
        RETURN;
    END IF;
    FOR due IN
        SELECT c.*, oldest.id AS oldest_id, oldest.error
        FROM chime.alert_channels c,
             LATERAL (SELECT * FROM chime.alert_log WHERE channel = ANY (ARRAY[c.name]) AND delivered_at IS NULL ORDER BY channel, id LIMIT 1) oldest
        WHERE c.name <> ALL (busy) AND (oldest.next_attempt_at <= clock_timestamp() OR CASE
            WHEN oldest.node_id IS NULL THEN c.updated_at > oldest.attempted_at
            ELSE oldest.node_id = node OR oldest.node_id NOT IN (SELECT id FROM chime.nodes) END)
    LOOP
        -- The node that had it may be recording its delivery just now.
        PERFORM FROM chime.alert_log WHERE id = due.oldest_id AND delivered_at IS NULL FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        IF due.kind = 'email' AND NOT can_mail THEN
            UPDATE chime.alert_log SET error = 'it waits for a node that was started with --smtp-url' WHERE id = due.oldest_id AND error IS NULL;
            CONTINUE;
        END IF;
        RETURN QUERY
        WITH claimed AS (
            UPDATE chime.alert_log
            SET node_id = node, attempts = attempts + 1, attempted_at = clock_timestamp(), next_attempt_at = clock_timestamp() + '2 minutes'
            WHERE id = ANY (ARRAY(SELECT id FROM chime.alert_log WHERE channel = ANY (ARRAY[due.name]) AND delivered_at IS NULL
                                  ORDER BY channel, id LIMIT CASE WHEN due.kind = 'webhook' THEN 1 ELSE 50 END FOR UPDATE SKIP LOCKED))
            RETURNING id, key, event, condition, rule_id, job_id, job_name, run_id, summary, detail, created_at,
                      current_database() AS database, (SELECT environment FROM chime.settings))
        SELECT due.name, due.kind, due.target, chime.mail_addresses(due.target), due.headers, jsonb_agg(claimed ORDER BY id) FROM claimed;
    END LOOP;
END $$;

-- Without a `failure`, the alerts were delivered. Otherwise the wait doubles, from a second to five minutes.
CREATE FUNCTION chime.record_delivery(node bigint, alert_ids bigint[], failure text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    UPDATE chime.alert_log
    SET node_id = NULL, error = left(failure, 1000), delivered_at = CASE WHEN failure IS NULL THEN clock_timestamp() END,
        next_attempt_at = clock_timestamp() + make_interval(secs => least(300, 2 ^ least(attempts - 1, 9)))
    WHERE id = ANY (alert_ids) AND delivered_at IS NULL AND (failure IS NULL OR node_id = node);
END;
