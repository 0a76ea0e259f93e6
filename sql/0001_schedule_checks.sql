-- Write-time checks of zones and cron expressions, so that a bad row fails its own statement with no
-- node running. They are the twin of src/schedule, limited to syntax and ranges, and a property test
-- holds the two in agreement.
--
-- Text is matched under the "C" collation, where letter case means the same in every locale (in a
-- Turkish one, FRI is not the upper case of fri).

-- No SET clause, which would prevent inlining; hence the qualified names.
CREATE FUNCTION chime.prefix_zone(cron_expr text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN pg_catalog.strpos(cron_expr COLLATE pg_catalog."C", '=') OPERATOR(pg_catalog.>) 0 THEN
    pg_catalog.substring(
        cron_expr COLLATE pg_catalog."C", E'(?i)^[ \t\n\r\f]*(?:CRON_)?TZ=([^ \t\n\r\f]*)'
    ) COLLATE pg_catalog."default"
END;

COMMENT ON FUNCTION chime.prefix_zone IS 'The zone in a CRON_TZ= or TZ= prefix, as typed, or NULL.';

CREATE FUNCTION chime.refuse(job_name text, problem text, hint text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE invalid_parameter_value USING MESSAGE = format('job "%s": %s', left(job_name, 200), problem), HINT = hint;
END
$$;

COMMENT ON FUNCTION chime.refuse IS 'Internal: raises the error for a bad value in a job.';

CREATE FUNCTION chime.zone_hint(zone text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN zone ~ '[0-9]' THEN
            'PostgreSQL reads the sign of an offset such as UTC+8 backwards. Name a place, such as Asia/Singapore.'
        ELSE coalesce(
            (
                -- The city that has the most of the typed pairs of letters, if it has most of them.
                SELECT format('Did you mean %s?', name)
                FROM lower(replace(split_part(zone, '/', -1), ' ', '_') COLLATE "C") AS typed,
                    pg_timezone_names,
                    lower(split_part(name, '/', -1) COLLATE "C") AS city,
                    LATERAL (
                        SELECT count(*) AS shared FROM generate_series(0, length(typed)) AS i
                        WHERE strpos(' ' || city || ' ', substr(' ' || typed || ' ', i + 1, 2)) > 0
                    ) AS pairs
                WHERE length(zone) BETWEEN 4 AND 64 AND name ~ '^[A-Z].*/'
                    AND shared >= 0.55 * (greatest(length(typed), length(city)) + 1)
                ORDER BY shared DESC, length(city), name
                LIMIT 1
            ),
            'Name a place, such as Europe/Berlin or America/New_York, or UTC.'
        )
    END
$$;

COMMENT ON FUNCTION chime.zone_hint IS 'Internal: advice for a zone that was refused.';

-- pg_timezone_names reads every zone file, which takes tens of milliseconds. Setting TimeZone looks up
-- one name and corrects its case, and the SET clause gives the caller's value back on return.
CREATE FUNCTION chime.canonical_zone(job_name text, zone text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET timezone = 'UTC' AS $$
DECLARE
    typed text COLLATE "C" := btrim(zone, E' \t\n\r\f');
    folded text COLLATE "C" := lower(typed);
BEGIN
    IF typed IS NULL OR typed = '' THEN
        RETURN NULL;
    END IF;
    -- The setting also takes POSIX rules, which all have a digit, and any file in the zone folder.
    IF (
        folded ~ '^[a-z]+(?:[/_-][a-z]+)*$'
        AND folded NOT IN ('posixrules', 'localtime', 'factory')
        AND (strpos(folded, '/') = 0 OR split_part(folded, '/', 1) IN (
            'africa', 'america', 'antarctica', 'arctic', 'asia', 'atlantic', 'australia', 'brazil', 'canada', 'chile', 'etc',
            'europe', 'indian', 'mexico', 'pacific', 'us'))
    ) OR folded ~ '^(?:etc/gmt(?:0|[+-][0-9]|[+]1[0-2]|-1[0-4])|gmt[+-]?0|est5edt|cst6cdt|mst7mdt|pst8pdt)$' THEN
        BEGIN
            RETURN set_config('TimeZone', typed, true);
        EXCEPTION WHEN invalid_parameter_value THEN
            NULL;
        END;
    END IF;
    PERFORM chime.refuse(
        job_name, format('time zone "%s" is not an IANA name', left(typed, 100)), chime.zone_hint(left(typed, 100))
    );
END
$$;

COMMENT ON FUNCTION chime.canonical_zone IS
    'The IANA name of a zone in its proper case, or NULL for a blank one. Raises for anything else.';

CREATE FUNCTION chime.check_cron_interval(job_name text, cron_expr text, spelled text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rest text COLLATE "C" := btrim(spelled);
    amount text COLLATE "C";
    unit text COLLATE "C";
    unit_ms integer;
    total_ms numeric := 0;
    problem text;
    hint text;
BEGIN
    LOOP
        amount := left(rest, length(rest) - length(ltrim(rest, '0123456789.')));
        rest := ltrim(substr(rest, length(amount) + 1));
        unit := left(rest, length(rest) - length(ltrim(rest, 'abcdefghijklmnopqrstuvwxyz')));
        rest := ltrim(substr(rest, length(unit) + 1));
        unit_ms := CASE
            WHEN unit IN ('s', 'sec', 'secs', 'second', 'seconds') THEN 1000
            WHEN unit IN ('m', 'min', 'mins', 'minute', 'minutes') THEN 60000
            WHEN unit IN ('h', 'hr', 'hrs', 'hour', 'hours') THEN 3600000
            WHEN unit IN ('d', 'day', 'days') THEN 86400000
            WHEN unit IN ('w', 'week', 'weeks') THEN 604800000
            WHEN unit IN ('ms', 'millisecond', 'milliseconds') THEN 1
        END;
        IF unit_ms IS NULL OR amount !~ '^[0-9]+(?:[.][0-9][0-9]?[0-9]?)?$'
            OR length(split_part(amount, '.', 1)) > 15
        THEN
            total_ms := NULL;
            EXIT;
        END IF;
        total_ms := total_ms + amount::numeric * unit_ms;
        EXIT WHEN rest = '';
    END LOOP;

    IF total_ms BETWEEN 100 AND 36500 * 86400000::numeric THEN
        RETURN;
    ELSIF total_ms < 100 THEN
        problem := 'is too short';
        hint := 'The shortest interval is 100 ms.';
    ELSIF total_ms IS NOT NULL THEN
        problem := 'is too long';
        hint := 'The longest interval is 36500 days.';
    ELSIF unit IN ('mo', 'mon', 'mons', 'month', 'months', 'y', 'year', 'years') THEN
        problem := 'has months or years, which vary in length';
        hint := 'Use days, or a cron expression such as "0 0 1 * *".';
    ELSE
        problem := 'is not valid';
        hint := 'Give each number a unit (ms, s, m, h, d or w), as in @every 90s or @every 1h30m.';
    END IF;
    PERFORM chime.refuse(job_name, format('the interval in cron_expr "%s" %s', cron_expr, problem), hint);
END
$$;

COMMENT ON FUNCTION chime.check_cron_interval IS 'Internal: checks the lower-case interval of an expression.';

CREATE FUNCTION chime.check_cron_field(job_name text, cron_expr text, place integer, field text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    label text := ('{second,minute,hour,day,month,weekday}'::text[])[place];
    lowest integer := ('{0,0,0,1,1,0}'::integer[])[place];
    highest integer := ('{59,59,23,31,12,7}'::integer[])[place];
    longest_step integer := ('{60,60,24,31,12,7}'::integer[])[place];
    -- One value of this field.
    one text := CASE label
        WHEN 'month' THEN '(?:[0-9]+|jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?'
            '|sep(?:tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)'
        WHEN 'weekday' THEN '(?:[0-9]+|(?:sun|mon|fri)(?:day)?|tue(?:sday)?|wed(?:nesday)?|thu(?:rsday)?|sat(?:urday)?)'
        ELSE '[0-9]+'
    END;
    grammar text := format(
        '^(?:(?:%2$s|%1$s(?:-%1$s)?)(?:/[0-9]+)?%3$s)$',
        one,
        CASE WHEN label IN ('day', 'weekday') THEN '[*?]' ELSE '[*]' END,
        CASE label WHEN 'day' THEN '|lw?|[$]|[0-9]+w' WHEN 'weekday' THEN '|' || one || '(?:l|#[0-9]+)' END
    );
    item text COLLATE "C";
    digits text;
    problem text;
BEGIN
    FOREACH item IN ARRAY string_to_array(field, ',') LOOP
        IF lower(item) !~ grammar THEN
            problem := format(
                '%s "%s" in cron_expr "%s" is not a value, a range (1-5) or a step (*/2)', label, item, cron_expr
            );
            EXIT;
        END IF;
        FOREACH digits IN ARRAY regexp_split_to_array(split_part(split_part(item, '/', 1), '#', 1), '[^0-9]+') LOOP
            IF nullif(digits, '')::numeric NOT BETWEEN lowest AND highest
                OR nullif(split_part(item, '#', 2), '')::numeric NOT BETWEEN 1 AND 5
            THEN
                problem := format('%s %s in cron_expr "%s" is out of range', label, item, cron_expr);
            END IF;
        END LOOP;
        EXIT WHEN problem IS NOT NULL;
        IF nullif(split_part(item, '/', 2), '')::numeric NOT BETWEEN 1 AND longest_step THEN
            PERFORM chime.refuse(
                job_name,
                format('the step of %s %s in cron_expr "%s" is out of range', label, item, cron_expr),
                format('A step counts within its field, from 1 to %s. ', longest_step)
                    || 'For a fixed rate, write an interval such as @every 90m.'
            );
        END IF;
    END LOOP;
    IF problem IS NOT NULL THEN
        PERFORM chime.refuse(job_name, problem, (ARRAY[
            'Seconds run from 0 to 59.',
            'Minutes run from 0 to 59.',
            'Hours run from 0 to 23.',
            'Days run from 1 to 31; L is the last, and 15W the Monday to Friday nearest the 15th.',
            'Months run from 1 to 12, or JAN to DEC.',
            'Weekdays run from 0 (Sunday) to 7, or SUN to SAT; 5L is the last Friday, and 5#1 to 5#5 count Fridays.'
        ])[place] || ' The fields are: [second] minute hour day month weekday.');
    END IF;
END
$$;

COMMENT ON FUNCTION chime.check_cron_field IS 'Internal: checks one field, from place 1 (second) to 6 (weekday).';

CREATE FUNCTION chime.check_cron_fields(job_name text, cron_expr text, body text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fields text[] COLLATE "C" := array_remove(string_to_array(body, ' '), '');
BEGIN
    -- EventBridge writes five fields and a year, which puts its ? where we have no day field.
    IF (cardinality(fields) = 6 AND (fields[6] ~ '^[12][0-9]{3}' OR '?' IN (fields[3], fields[5])))
        OR (cardinality(fields) = 7 AND fields[7] ~ '^(?:[12][0-9]{3}|[*])')
    THEN
        PERFORM chime.refuse(
            job_name,
            format('cron_expr "%s" ends in a year field, which is not supported', cron_expr),
            'Leave the year out. Limit a job with starts_at and ends_at, or run it once with run_at.'
        );
    ELSIF cardinality(fields) NOT IN (5, 6) THEN
        PERFORM chime.refuse(
            job_name,
            format('cron_expr "%s" needs 5 or 6 fields but has %s', cron_expr, cardinality(fields)),
            'The fields are: [second] minute hour day month weekday. '
                'For a fixed rate, write an interval such as @every 5m.'
        );
    END IF;
    FOR i IN 1 .. cardinality(fields) LOOP
        IF fields[i] <> '*' THEN
            PERFORM chime.check_cron_field(job_name, cron_expr, i + 6 - cardinality(fields), fields[i]);
        END IF;
    END LOOP;
    IF strpos(fields[4], '?') > 0 AND fields[6] ~ '(?:^|[,-])[0-9]' THEN
        RAISE WARNING USING
            MESSAGE = format(
                'job "%s": cron_expr "%s" looks like Quartz, where weekday 1 is Sunday; here 0 is Sunday and 1 is Monday',
                job_name, cron_expr
            ),
            HINT = 'Write weekdays by name, such as MON, to be sure.';
    END IF;
END
$$;

COMMENT ON FUNCTION chime.check_cron_fields IS 'Internal: checks the five or six fields of an expression.';

CREATE FUNCTION chime.check_cron_expr(job_name text, cron_expr text, zone text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    body text COLLATE "C" := cron_expr;
    prefix text COLLATE "C" := chime.prefix_zone(cron_expr);
BEGIN
    IF octet_length(cron_expr) > 1000 THEN
        PERFORM chime.refuse(
            job_name,
            format('cron_expr "%s"... is %s bytes long', left(cron_expr, 100), octet_length(cron_expr)),
            'The limit is 1000 bytes. Use ranges and steps instead of long lists.'
        );
    END IF;

    IF prefix IS NOT NULL THEN
        body := substr(body, strpos(body, '=') + 1 + length(prefix));
        IF chime.canonical_zone(job_name, prefix) IS NULL THEN
            PERFORM chime.refuse(
                job_name,
                format('cron_expr "%s" has no time zone after the = sign', cron_expr),
                'Write it without a space, as in CRON_TZ=Europe/Berlin 0 9 * * *.'
            );
        ELSIF lower(prefix) <> lower(nullif(btrim(zone, E' \t\n\r\f'), '') COLLATE "C") THEN
            PERFORM chime.refuse(
                job_name,
                format('the zone in cron_expr "%s" conflicts with timezone "%s"', cron_expr, zone),
                'Remove the prefix, or set timezone to NULL or to the same zone.'
            );
        END IF;
        body := ltrim(body);
    END IF;

    -- One statement may bring 100,000 expressions, so the usual ones pass on a single match, with a comma
    -- put after every item. Whatever this misses is checked item by item.
    IF replace(lower(body), ' ', ', ') || ',' ~ (
        '^(?:(?:(?:[*]|[0-5]?[0-9](?:-[0-5]?[0-9])?)(?:/(?:[1-9]|[1-5][0-9]))?,)+ ){1,2}'
        '(?:(?:[*]|(?:[01]?[0-9]|2[0-3])(?:-(?:[01]?[0-9]|2[0-3]))?)(?:/(?:[1-9]|1[0-9]))?,)+ '
        '(?:(?:(?:[*]|(?:0?[1-9]|[12][0-9]|3[01])(?:-(?:[1-9]|[12][0-9]|3[01]))?)(?:/(?:[1-9]|1[0-9]))?|l),)+ '
        '(?:(?:[*]|(?:0?[1-9]|1[0-2])(?:-(?:[1-9]|1[0-2]))?)(?:/[1-9])?,)+ '
        '(?:(?:[*?]|(?:[0-7]|sun|mon|tue|wed|thu|fri|sat)(?:-(?:[0-7]|sun|thu|fri|sat))?),)+$'
    ) THEN
        RETURN;
    END IF;

    -- Likewise the usual intervals, whose digits are too few to be too long.
    IF body ~ '^(?:@every [1-9][0-9]{0,5}[sm]|@every [1-9][0-9]{2,7}ms|[1-9][0-9]{0,5} seconds)$' THEN
        RETURN;
    END IF;

    body := btrim(translate(body, E'\t\n\r\f', '    '));
    IF body IS NULL OR (body = '' AND prefix IS NULL) THEN
        RETURN;
    ELSIF starts_with(lower(body), '@every') THEN
        PERFORM chime.check_cron_interval(job_name, cron_expr, substr(lower(body), 7));
    ELSIF lower(body) ~ '^[0-9]* *seconds?$' THEN
        PERFORM chime.check_cron_interval(job_name, cron_expr, lower(body));
    ELSIF NOT starts_with(body, '@') THEN
        PERFORM chime.check_cron_fields(job_name, cron_expr, body);
    ELSIF lower(body) NOT IN ('@hourly', '@daily', '@midnight', '@weekly', '@monthly', '@yearly', '@annually') THEN
        PERFORM chime.refuse(
            job_name,
            format('"%s" in cron_expr is not a known macro', body),
            'Use @hourly, @daily, @weekly, @monthly or @yearly alone, or an interval such as @every 90s.'
        );
    END IF;
END
$$;

COMMENT ON FUNCTION chime.check_cron_expr IS
    'Raises unless an expression is blank or has valid syntax and ranges. It may still never fire.';
