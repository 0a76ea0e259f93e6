-- Run events as notifications, for programs that do not embed a node.

-- Any role that can connect may listen, so the payload holds no output, error or args.
CREATE FUNCTION chime.notify_run() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
BEGIN
    PERFORM pg_notify('chime_runs', jsonb_build_object(
        'run_id', NEW.id, 'job_id', NEW.job_id, 'job_name', NEW.job_name, 'status', NEW.status,
        'scheduled_for', NEW.scheduled_for, 'slots', NEW.slots, 'shard', NEW.shard, 'attempt', NEW.attempt)::text);
    RETURN NULL;
END $$;

-- While it is off there is no trigger, and so no cost. Firing would queue behind a wait for the table's lock,
-- which is why that wait is short.
CREATE FUNCTION chime.notify_runs(enabled boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
BEGIN
    IF enabled IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'chime.notify_runs takes true or false, not NULL';
    ELSIF enabled = EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'chime.active_runs'::regclass AND tgname = 'notify_new_run') THEN
        RETURN;
    ELSIF enabled THEN
        CREATE OR REPLACE TRIGGER notify_new_run AFTER INSERT ON chime.active_runs
        FOR EACH ROW WHEN (NEW.status <> 'pending') EXECUTE FUNCTION chime.notify_run();
        CREATE OR REPLACE TRIGGER notify_changed_run AFTER UPDATE OF status ON chime.active_runs
        FOR EACH ROW WHEN (NEW.status NOT IN ('pending', OLD.status)) EXECUTE FUNCTION chime.notify_run();
    ELSE
        DROP TRIGGER IF EXISTS notify_new_run ON chime.active_runs;
        DROP TRIGGER IF EXISTS notify_changed_run ON chime.active_runs;
    END IF;
EXCEPTION WHEN lock_not_available THEN
    RAISE lock_not_available USING MESSAGE = 'run notifications were not switched, because an open transaction is using chime.runs',
        HINT = 'Try again when it has ended. pg_stat_activity shows it.';
END $$;
COMMENT ON FUNCTION chime.notify_runs IS 'Switches notifications of runs that start or end, as JSON on the channel chime_runs. Off by default.';
