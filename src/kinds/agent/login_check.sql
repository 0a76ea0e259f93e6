-- What this login can do that an agent's must not: a few findings, each with its cure. $1 is whether it may write.
-- Every role that it could switch to counts.
WITH roles AS (
    SELECT * FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER')
), usable AS (
    SELECT n.oid, n.nspname, r.oid AS role FROM pg_namespace n, roles r
    WHERE has_schema_privilege(r.oid, n.oid, 'USAGE') AND n.nspname !~ '^pg_(temp|toast)'
)
SELECT finding FROM (
    SELECT 1, format('it has the powers of "%s" over the server', rolname) FROM roles
    WHERE rolsuper OR rolcreaterole OR rolcreatedb OR rolreplication
       OR rolname IN ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program', 'pg_signal_backend')
    UNION ALL
    SELECT 2, 'it can use the schema chime' FROM usable WHERE nspname = 'chime'
    UNION ALL
    SELECT 3, format('it can write to %I.%I', u.nspname, c.relname) FROM usable u JOIN pg_class c ON c.relnamespace = u.oid
    WHERE NOT $1 AND c.oid <> 'pg_settings'::regclass AND CASE
        -- Our stand-in for pg_cron is open to all, but acts with its caller's rights.
        WHEN u.nspname = 'cron' AND c.relname IN ('job', 'job_run_details') AND 'security_invoker=true' = ANY (c.reloptions) THEN false
        WHEN c.relkind = 'S' THEN has_sequence_privilege(u.role, c.oid, 'USAGE, UPDATE')
        WHEN c.relkind IN ('r', 'p', 'v', 'm', 'f') THEN has_table_privilege(u.role, c.oid, 'DELETE, TRUNCATE, TRIGGER')
                                                         OR has_any_column_privilege(u.role, c.oid, 'INSERT, UPDATE') END
    UNION ALL
    SELECT 4, format('it can create objects in the schema %I (REVOKE CREATE ON SCHEMA %1$I FROM it or PUBLIC)', nspname) FROM usable
    WHERE NOT $1 AND has_schema_privilege(role, oid, 'CREATE')
    UNION ALL
    SELECT 5, 'it can create schemas' FROM roles WHERE NOT $1 AND has_database_privilege(oid, current_database(), 'CREATE')
    UNION ALL
    SELECT 6, format('it owns %s', pg_describe_object(d.classid, d.objid, 0)) FROM pg_shdepend d JOIN roles r ON r.oid = d.refobjid
    WHERE NOT $1 AND d.deptype = 'o' AND d.dbid IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    UNION ALL
    -- Only a volatile function can write. For a login that may write anyway, what counts is a way into chime.
    SELECT 7, format('it can call %s, which runs as %s (REVOKE EXECUTE ON ROUTINE %1$s FROM it or PUBLIC)', p.oid::regprocedure, p.proowner::regrole)
    FROM usable u JOIN pg_proc p ON p.pronamespace = u.oid
    WHERE p.prosecdef AND p.provolatile = 'v' AND p.prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
      AND has_function_privilege(u.role, p.oid, 'EXECUTE')
      AND (NOT $1 OR has_schema_privilege(p.proowner, to_regnamespace('chime'), 'USAGE'))
) findings (rank, finding)
GROUP BY rank, finding ORDER BY rank, finding LIMIT 3
