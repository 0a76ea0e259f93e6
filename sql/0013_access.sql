-- Who may do what. Privileges on objects say what a role may try, and row-level security on which rows.
-- Admins have the privileges of the tables' owner, so no policy applies to them or slows them down.

CREATE TABLE chime.grants (
    role       text PRIMARY KEY,
    read_only  boolean NOT NULL,
    kinds      text[] NOT NULL,
    secrets    text[] NOT NULL,
    hosts      text[] NOT NULL,
    groups     text[] NOT NULL,
    granted_by text NOT NULL DEFAULT current_user,
    granted_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
COMMENT ON TABLE chime.grants IS 'What roles other than admins may do. Change it with chime.grant_access() and chime.revoke_access().';
COMMENT ON COLUMN chime.grants.read_only IS 'The role sees every job and run, and changes nothing. Otherwise it sees and manages its own.';
COMMENT ON COLUMN chime.grants.kinds IS 'The kinds of job that the role may write.';
COMMENT ON COLUMN chime.grants.secrets IS 'The names that its jobs may use in $secret(NAME).';
COMMENT ON COLUMN chime.grants.hosts IS 'The hosts that its jobs may call: host, host:port, *.domain or *.';
COMMENT ON COLUMN chime.grants.groups IS 'The concurrency groups that its jobs may join.';

-- All that a grant opens, by name, with each privilege. Everything else in the schema is for admins.
-- A function that runs with its caller's rights needs those that it calls listed too.
CREATE FUNCTION chime.opened(read_only boolean) RETURNS TABLE (name text, privileges text)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT unnest(o.names), o.privileges FROM (VALUES
        (true, 'SELECT', '{cron_jobs, job_status, progress, runs, job_log, job_changes, nodes, handlers, settings,
                           concurrency_groups, task_options, grants, migrations, transcripts,
                           gaps, backfills, backfill_requests, pruned_slots, pruned_in_stretches, prune_queue, retention, past_nodes, node_history}'::text[]),
        -- Never the token, with which a run can be ended.
        (true, 'SELECT (id, job_id, job_name, job_version, scheduled_for, shard, attempt, origin, status, slots, scheduled_through,
                        node, started_at, finished_at, output, error, args, series, owner, not_before, retried)', '{active_runs}'),
        (true, 'EXECUTE', '{caller, is_admin, reads_all, may_read, global_version, all_paused, can_run, logged_job, job, run, wait,
                            allowed_tools, no_such_job, trimmed, nearest, did_you_mean, refuse, gaps_of, is_unrun, stands_in, lacks_a_shard,
                            run_context, job_name, run_id, scheduled_for, last_success_slot, attempt, shard, shards, args,
                            idempotency_key}'),
        (false, 'INSERT, UPDATE, DELETE', '{cron_jobs}'),
        (false, 'SELECT', '{cron_jobs_id_seq}'),
        (false, 'EXECUTE', '{require_manager, schedule, unschedule, restore, set_enabled, pause, resume, run_now, cancel, retry,
                             backfill, cancel_backfill, commit_own_run}')
    ) o (for_readers, privileges, names) WHERE o.for_readers OR NOT read_only;
END;

-- A role's own grant and those of the roles whose privileges it inherits. A role that was dropped and
-- created again has lost its use of the schema, and with that its grant.
CREATE FUNCTION chime.grants_of(role_name text) RETURNS SETOF chime.grants
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM chime.grants g
    WHERE pg_has_role(to_regrole(quote_ident(role_name)), to_regrole(quote_ident(g.role)), 'USAGE')
      AND has_schema_privilege(to_regrole(quote_ident(g.role)), 'chime', 'USAGE');
END;

-- What a role's jobs may use.
CREATE FUNCTION chime.grant_of(role_name text, OUT kinds text[], OUT secrets text[], OUT hosts text[], OUT groups text[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    WITH held AS (SELECT * FROM chime.grants_of(role_name))
    SELECT ARRAY(SELECT unnest(h.kinds) FROM held h), ARRAY(SELECT unnest(h.secrets) FROM held h),
           ARRAY(SELECT unnest(h.hosts) FROM held h), ARRAY(SELECT unnest(h.groups) FROM held h)
    INTO kinds, secrets, hosts, groups;
END $$;

CREATE FUNCTION chime.reads_all(role_name text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN chime.is_admin(role_name) OR EXISTS (SELECT FROM chime.grants_of(role_name) g WHERE g.read_only);
END $$;

-- For functions. A policy spells the same out, so that it asks once for a query and not once for each row.
CREATE FUNCTION chime.may_read(owner text) RETURNS boolean
LANGUAGE sql STABLE
RETURN owner IS NOT DISTINCT FROM chime.caller() OR chime.reads_all(chime.caller());

-- Raises unless the caller may act on the jobs and runs of this owner.
CREATE FUNCTION chime.require_manager(owner text) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT chime.is_admin(chime.caller())
       AND NOT EXISTS (SELECT FROM chime.grants_of(chime.caller()) g WHERE NOT g.read_only AND owner = chime.caller()) THEN
        RAISE insufficient_privilege USING MESSAGE = format('role "%s" may not manage the jobs of "%s"', chime.caller(), owner);
    END IF;
END $$;

-- The fence, for a role's own login. It takes the run's token as well, which only the node knows.
CREATE FUNCTION chime.commit_own_run(run_id bigint, run_token bigint, run_output text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    RETURN chime.commit_run(run_id, (SELECT run_token FROM chime.active_runs a WHERE a.id = run_id AND a.owner = session_user), run_output);
END $$;

CREATE POLICY owners ON chime.cron_jobs USING (owner = (SELECT current_user::text));
CREATE POLICY readers ON chime.cron_jobs FOR SELECT USING ((SELECT chime.reads_all(current_user)));
CREATE POLICY readers ON chime.runs FOR SELECT
USING (owner = (SELECT current_user::text) OR (SELECT chime.reads_all(current_user)));
CREATE POLICY readers ON chime.active_runs FOR SELECT
USING (owner = (SELECT current_user::text) OR (SELECT chime.reads_all(current_user)));
CREATE POLICY readers ON chime.job_log FOR SELECT
USING (owner = (SELECT current_user::text) OR (SELECT chime.reads_all(current_user)));
CREATE POLICY readers ON chime.progress FOR SELECT
USING ((SELECT chime.reads_all(current_user)) OR EXISTS (SELECT FROM chime.cron_jobs j WHERE j.id = job_id));
CREATE POLICY readers ON chime.grants FOR SELECT
USING ((SELECT chime.reads_all(current_user)) OR pg_has_role(to_regrole(quote_ident(role)), 'USAGE'));
CREATE POLICY readers ON chime.settings FOR SELECT USING (true);
CREATE POLICY readers ON chime.concurrency_groups FOR SELECT USING (true);
CREATE POLICY readers ON chime.migrations FOR SELECT USING (true);

-- Holds a writer who is no admin to its own rows, even if it has BYPASSRLS, and says why where a policy would not.
CREATE FUNCTION chime.verify_writer() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    generated_id bigint;
BEGIN
    IF NEW.owner <> current_user OR OLD.owner <> current_user THEN
        RAISE insufficient_privilege USING COLUMN = 'owner',
            MESSAGE = format('job "%s": role "%s" may not write a job whose owner is "%s"', NEW.name, current_user,
                             CASE WHEN NEW.owner <> current_user THEN NEW.owner ELSE OLD.owner END),
            HINT = 'Only an admin sets owner to another role. Leave it out.';
    ELSIF TG_OP = 'INSERT' THEN
        BEGIN
            generated_id := currval('chime.cron_jobs_id_seq');
        EXCEPTION WHEN object_not_in_prerequisite_state THEN
            NULL;
        END;
        -- An old id would bring another job's waiting runs with it, and a future one would fail another's insert.
        IF NEW.id IS DISTINCT FROM generated_id THEN
            IF NOT EXISTS (SELECT FROM chime.cron_jobs j WHERE j.id = NEW.id AND j.owner = current_user) THEN
                RAISE insufficient_privilege USING COLUMN = 'id', HINT = 'Leave id out, and it is generated.',
                    MESSAGE = format('job "%s": only an admin may choose an id such as %s', NEW.name, NEW.id);
            END IF;
        END IF;
    END IF;
    RETURN NEW;
END $$;

-- It follows prepare_job by its name. Only admins have the TRIGGER privilege, which is the cheapest way to tell.
CREATE TRIGGER verify_writer BEFORE INSERT OR UPDATE ON chime.cron_jobs
FOR EACH ROW WHEN (NOT has_table_privilege('chime.cron_jobs'::regclass, 'TRIGGER')) EXECUTE FUNCTION chime.verify_writer();

-- The host and port of a URL, or NULL where only a node can tell: a secret or an international name.
CREATE FUNCTION chime.url_peer(url text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN (SELECT rtrim(m[2], '.') || ':' || coalesce(m[3], CASE m[1] WHEN 'https' THEN '443' ELSE '80' END)
        FROM regexp_match(lower(url), '^(https?)://(?:[^/?#\\]*@)?([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]+))?(?:[/?#]|$)') m);

CREATE FUNCTION chime.host_is_granted(peer text, hosts text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN EXISTS (SELECT FROM unnest(hosts) host, unnest(ARRAY[peer, regexp_replace(peer, ':[0-9]+$', '')]) form
               WHERE form = host OR starts_with(host, '*') AND starts_with(reverse(form), reverse(substr(host, 2))));

-- Refuses a job that uses more than its owner was granted. A node checks again when a run starts.
CREATE FUNCTION chime.check_grant(job_name text, owner text, job_kind text, url text, options jsonb, job_group text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    held record := chime.grant_of(owner);
    lacking text;
BEGIN
    IF to_regrole(quote_ident(owner)) IS NULL THEN
        PERFORM chime.refuse(job_name, format('owner "%s" is no role', left(owner, 100)),
                             chime.did_you_mean(owner, ARRAY(SELECT role FROM chime.grants)) || 'Name an admin, or a role in chime.grants.');
    END IF;
    lacking := CASE WHEN job_kind = 'shell' THEN 'the kind shell'
                    WHEN job_kind = 'sql' AND options ? 'connection' THEN 'task_data key "connection"'
                    WHEN job_kind = 'http' AND (options -> 'headers')::text ~* '[{ ]" *host *": ' THEN 'the header Host' END;
    IF lacking IS NOT NULL THEN
        RAISE insufficient_privilege USING HINT = 'Only a job whose owner is an admin can use it.',
            MESSAGE = format('job "%s": %s is for admins, and role "%s" is none', job_name, lacking, owner);
    END IF;
    lacking := coalesce(
        CASE WHEN job_kind <> ALL (held.kinds) THEN format('the kind %s', job_kind)
             WHEN job_group IS NOT NULL AND job_group <> ALL (held.groups) THEN format('the concurrency group "%s"', job_group)
             WHEN chime.url_peer(url) IS NOT NULL AND NOT chime.host_is_granted(chime.url_peer(url), held.hosts)
             THEN format('the host "%s"', chime.url_peer(url)) END,
        (SELECT format('the secret "%s"', name) FROM chime.secret_names(concat(url, ' ', options)) name
         WHERE upper(name COLLATE "C") <> ALL (held.secrets) LIMIT 1));
    IF lacking IS NOT NULL THEN
        RAISE insufficient_privilege USING HINT = 'An admin grants it with chime.grant_access(). chime.grants shows what is granted.',
            MESSAGE = format('job "%s": role "%s" was not granted %s', job_name, owner, lacking);
    END IF;
END $$;

-- An edit that leaves what a job does alone needs no grant, so a job can be paused after its grant shrank.
CREATE FUNCTION chime.check_grants() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off AS $$
DECLARE
    admins text[] := chime.admins();
BEGIN
    IF NOT EXISTS (SELECT FROM new_rows n WHERE n.owner <> ALL (admins)) THEN
        RETURN NULL;
    ELSIF TG_OP = 'INSERT' THEN
        PERFORM chime.check_grant(min(name), owner, kind, url, options, concurrency_group)
        FROM (SELECT n.*, CASE WHEN n.kind = 'http' THEN n.command END AS url, n.task_data - 'args' AS options FROM new_rows n) n
        WHERE owner <> ALL (admins) GROUP BY owner, kind, url, options, concurrency_group;
    ELSE
        PERFORM chime.check_grant(min(name), owner, kind, url, options, concurrency_group)
        FROM (SELECT n.*, CASE WHEN n.kind = 'http' THEN n.command END AS url, n.task_data - 'args' AS options
              FROM new_rows n JOIN old_rows o USING (id)
              WHERE (n.owner, n.kind, n.command, n.task_data, n.concurrency_group) IS DISTINCT FROM
                    (o.owner, o.kind, o.command, o.task_data, o.concurrency_group)) n
        WHERE owner <> ALL (admins) GROUP BY owner, kind, url, options, concurrency_group;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER verify_inserts AFTER INSERT ON chime.cron_jobs REFERENCING NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION chime.check_grants();
CREATE TRIGGER verify_updates AFTER UPDATE ON chime.cron_jobs REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
FOR EACH STATEMENT EXECUTE FUNCTION chime.check_grants();

-- Makes a grantee's privileges exactly those of a grant, or with NULL none. Grantee 0 is PUBLIC.
CREATE FUNCTION chime.set_privileges(grantee regrole, read_only boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
DECLARE
    target text := CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::text END;
    statement text;
BEGIN
    -- Two GRANTs on one object would fail with "tuple concurrently updated".
    PERFORM pg_advisory_xact_lock(chime.tag_class('grants'), 0);
    EXECUTE format('REVOKE ALL ON ALL TABLES IN SCHEMA chime FROM %1$s CASCADE; REVOKE ALL ON ALL SEQUENCES IN SCHEMA chime FROM %1$s CASCADE;
                    REVOKE ALL ON ALL ROUTINES IN SCHEMA chime FROM %1$s CASCADE; REVOKE ALL ON SCHEMA chime FROM %1$s CASCADE', target);
    IF read_only IS NULL THEN
        RETURN;
    END IF;
    EXECUTE format('GRANT USAGE ON SCHEMA chime TO %s', target);
    FOR statement IN
        SELECT format('GRANT %s ON %s TO %s', o.privileges, found.object, target)
        FROM chime.opened(read_only) o JOIN (
            SELECT relname, false, oid::regclass::text FROM pg_class WHERE relnamespace = 'chime'::regnamespace UNION ALL
            SELECT proname, true, 'ROUTINE ' || oid::regprocedure FROM pg_proc WHERE pronamespace = 'chime'::regnamespace
        ) found (name, is_routine, object) ON found.name = o.name AND found.is_routine = (o.privileges = 'EXECUTE')
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- Follows every migration: closes what PUBLIC and ALTER DEFAULT PRIVILEGES opened, and opens new objects to
-- the granted roles. Row-level security on every table also keeps out pg_write_all_data.
CREATE FUNCTION chime.seal() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    granted chime.grants[] := ARRAY(
        SELECT g FROM chime.grants g WHERE has_schema_privilege(to_regrole(quote_ident(g.role)), 'chime', 'USAGE'));
    open_table regclass;
BEGIN
    FOR open_table IN SELECT oid FROM pg_class WHERE relnamespace = 'chime'::regnamespace AND relkind = 'r' AND NOT relrowsecurity LOOP
        EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', open_table);
    END LOOP;
    PERFORM chime.set_privileges(grantee, NULL) FROM (
        SELECT 0::oid UNION
        SELECT a.grantee FROM pg_default_acl d, aclexplode(d.defaclacl) a
        WHERE pg_get_userbyid(d.defaclrole) = current_user AND d.defaclnamespace IN (0, 'chime'::regnamespace)
          AND NOT chime.is_admin(pg_get_userbyid(a.grantee))) opened (grantee);
    PERFORM chime.set_privileges(to_regrole(quote_ident(g.role)), g.read_only) FROM unnest(granted) g WHERE NOT chime.is_admin(g.role);
END $$;

-- The role of this name, as it was created or as SQL would spell it.
CREATE FUNCTION chime.role_named(name text) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT r.rolname::text FROM pg_roles r, unnest(ARRAY[name, btrim(name, E' \t\r\n"'), lower(chime.trimmed(name))])
        WITH ORDINALITY s (spelling, place) WHERE r.rolname::text = s.spelling ORDER BY s.place LIMIT 1);

-- A list without blanks and repeats, each of whose items must match the pattern.
CREATE FUNCTION chime.granted_list(items text[], what text, pattern text, hint text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    list text[] := ARRAY(SELECT DISTINCT chime.trimmed(i) FROM unnest(items) i WHERE chime.trimmed(i) IS NOT NULL ORDER BY 1);
    bad text := (SELECT i FROM unnest(list) i WHERE i !~ pattern LIMIT 1);
BEGIN
    IF bad IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s "%s" cannot be granted', what, left(bad, 100)), HINT = hint;
    END IF;
    RETURN list;
END $$;

CREATE FUNCTION chime.grant_access(
    role text, kinds text[] DEFAULT NULL, secrets text[] DEFAULT NULL, hosts text[] DEFAULT NULL,
    read_only boolean DEFAULT false, groups text[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee text := chime.role_named(role);
BEGIN
    read_only := read_only IS TRUE;
    IF grantee IS NULL THEN
        RAISE undefined_object USING MESSAGE = format('role "%s" does not exist', left(role, 100)),
            HINT = chime.did_you_mean(role, ARRAY(SELECT rolname::text FROM pg_roles LIMIT 1000)) || 'CREATE ROLE makes one.';
    ELSIF chime.is_admin(grantee) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('role "%s" is an admin, which no grant can limit', grantee),
            HINT = 'It has the privileges of the owner of the schema chime. Use a role that does not.';
    ELSIF read_only AND cardinality(kinds || secrets || hosts || groups) > 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a read-only grant takes no kinds, secrets, hosts or groups',
            HINT = 'Leave those out, or leave out read_only.';
    END IF;
    kinds := chime.granted_list(lower(coalesce(kinds, CASE WHEN NOT read_only THEN '{sql}'::text[] END)::text COLLATE "C")::text[],
        'kind', '^(sql|http|handler|agent)$', 'Grant sql, http, handler or agent. Jobs of kind shell are for admins.');
    secrets := chime.granted_list(upper(secrets::text COLLATE "C")::text[],
        'secret', '^[A-Z0-9_][A-Z0-9_.-]*$', 'Give the NAME in $secret(NAME): letters, digits, _, - and .');
    hosts := chime.granted_list(lower(hosts::text COLLATE "C")::text[],
        'host', '^(\*|(\*\.)?[a-z0-9_.-]*[a-z0-9]|\[[0-9a-f:.]+\])(:[0-9]{1,5})?$',
        'Write api.example.com, api.example.com:8443, *.example.com or *, without a scheme or a path.');
    groups := chime.granted_list(groups, 'group', '', '');

    PERFORM chime.set_privileges(to_regrole(quote_ident(grantee)), read_only);
    DELETE FROM chime.grants g WHERE g.role = grantee;
    INSERT INTO chime.grants VALUES (grantee, read_only, kinds, secrets, hosts, groups);
END $$;
COMMENT ON FUNCTION chime.grant_access IS 'Lets a role manage its own jobs, of kind sql unless kinds are named, or with read_only see every job. Replaces the role''s earlier grant.';

CREATE FUNCTION chime.revoke_access(role text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee text := coalesce(chime.role_named(role), role);
BEGIN
    DELETE FROM chime.grants g WHERE g.role = grantee;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('role "%s" has no grant', left(role, 100)),
            HINT = chime.did_you_mean(role, ARRAY(SELECT g.role FROM chime.grants g)) || 'chime.grants lists the grants.';
    ELSIF chime.role_named(role) IS NOT NULL AND NOT chime.is_admin(grantee) THEN
        PERFORM chime.set_privileges(to_regrole(quote_ident(grantee)), NULL);
    END IF;
END $$;
COMMENT ON FUNCTION chime.revoke_access IS 'Takes a role''s grant away. Its jobs stay, and their runs fail until it has one again.';
