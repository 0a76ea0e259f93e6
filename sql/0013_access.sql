-- Who may do what.

CREATE FUNCTION chime.may_read(owner text) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN chime.is_admin(chime.caller());

-- Raises unless the caller may act on the jobs and runs of this owner.
CREATE FUNCTION chime.require_manager(owner text) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT chime.is_admin(chime.caller()) THEN
        RAISE insufficient_privilege USING MESSAGE = format('role "%s" may not manage the jobs of "%s"', chime.caller(), owner);
    END IF;
END $$;

CREATE FUNCTION chime.grant_of(role_name text, OUT kinds text[], OUT secrets text[], OUT hosts text[])
LANGUAGE sql STABLE
BEGIN ATOMIC SELECT '{}'::text[], '{}'::text[], '{}'::text[]; END;
