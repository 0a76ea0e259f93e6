CREATE TABLE IF NOT EXISTS public.ticks (slot timestamptz PRIMARY KEY, ran_at timestamptz NOT NULL DEFAULT clock_timestamp());

INSERT INTO chime.cron_jobs (name, description, cron_expr, timezone, command) VALUES
    ('tick', 'A sample: notes each of its slots in a table.', '*/10 * * * * *', NULL,
     'INSERT INTO ticks (slot) VALUES (chime.scheduled_for()) ON CONFLICT DO NOTHING'),
    ('trim-ticks', 'A sample: keeps that table small.', '*/5 * * * *', NULL,
     $$DELETE FROM ticks WHERE slot < now() - interval '1 hour'$$),
    ('nightly-vacuum', 'A sample: runs outside a transaction, at a local time.', '30 2 * * *', 'Europe/Berlin',
     'VACUUM ANALYZE ticks');
