//! Reading connection strings, with no server.

use super::*;

#[test]
fn strings_work_as_pasted() {
    for text in [
        "postgres://app:hunter2@db.example.com/shop",
        " \"postgresql://app:hunter2@db.example.com:5432/shop?sslmode=require\"\r\n",
        "psql 'postgresql://app:hunter2@db.example.com/shop?sslmode=require&channel_binding=require'",
        "POSTGRESQL+psycopg://app:hunter2@db.example.com/shop?SSLMode=Verify-Full&sslrootcert=system",
        "postgres://app:hunter2@db.example.com/shop?pgbouncer=true&schema=public&pool_timeout=0&",
        "postgres://app:hunter2@db.example.com/shop?options=endpoint%3Dep-1&supa=base-pooler.x",
        "jdbc:postgresql://db.example.com:5432/shop?user=app&password=hunter2&ssl=true",
        "postgres:///shop?host=db.example.com&user=app&password=hunter2",
        "host=db.example.com dbname=shop user=app password=hunter2",
        "host = db.example.com\n dbname='shop' user=app password='hunter2'",
    ] {
        let target = parse(text).unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(target.to_string(), "app@db.example.com:5432/shop", "{text}");
        assert_eq!(target.password(), Some(PASSWORD), "{text}");
        assert!(!format!("{target:?}").contains(PASSWORD));
    }
}

#[test]
fn hosts_come_in_every_form() {
    for (text, shown) in [
        ("postgres://app@one:1,two,[::1]:3/shop", "app@one:1,two:5432,[::1]:3/shop"),
        ("host=one,two port=6432 user=app", "app@one:6432,two:6432/app"),
        ("postgres://app@%2Frun%2Fpg:6432/shop", "app@/run/pg:6432/shop"),
        (
            "postgres://app@/shop?host=/cloudsql/project:region:db",
            "app@/cloudsql/project:region:db:5432/shop",
        ),
        ("postgres://app@server:hunter2@one/my%20shop", "app@server@one:5432/my shop"),
        ("postgres://one/shop?user=app@server", "app@server@one:5432/shop"),
    ] {
        assert_eq!(parse(text).unwrap().to_string(), shown);
    }
}

#[test]
fn variables_fill_in_only_what_is_absent() {
    let environment = environment(&[
        ("PGHOST", "one"),
        ("PGPORT", "6432"),
        ("PGUSER", "app"),
        ("PGDATABASE", "shop"),
        ("PGPASSWORD", PASSWORD),
    ]);
    let alone = Target::parse_in(" ", &environment).unwrap();
    assert_eq!((alone.to_string().as_str(), alone.password()), ("app@one:6432/shop", Some(PASSWORD)));
    let mixed = Target::parse_in("postgres://two/other", &environment).unwrap();
    assert_eq!(mixed.to_string(), "app@two:6432/other");
}

#[test]
fn bad_string_is_refused_with_the_fix_and_without_the_password() {
    for (text, wanted) in [
        ("postgres://app:hunter2@db/shop?sslmod=require", "did you mean sslmode?"),
        ("postgres://app:hunter2@db/shop?colour=red", "unknown key \"colour\""),
        ("postgres://app:hunter2@db/shop?sslmode=yes", "one of disable, allow, prefer"),
        ("postgres://app:hunter2@db/shop?sslmode=verify-ca", "add sslrootcert"),
        ("postgres://app:hunter2@db/shop?sslmode=require&sslrootcert=system", "needs sslmode=verify-full"),
        ("postgres://app:hunter2@db/shop?sslcrl=list.pem", "sslcrl is not supported"),
        ("postgres://app:hunter2@db/shop?connect_timeout=soon", "whole number"),
        ("postgres://app:hunter2@db:99999/shop", "port is not a number"),
        ("postgres://app:hunter2/shop", "port is not a number"),
        ("postgres://app:12/hunter2@db/shop", "%2F"),
        ("postgres://app:12?hunter2=x@db/shop", "%3F"),
        ("mysql://app:hunter2@db/shop", "postgresql://"),
        ("app:hunter2@db/shop", "neither a URL nor"),
        ("Host=db;Username=app;Password=hunter2", "separate pairs with spaces"),
        ("host=db password='hunter2", "never closed"),
        ("host=a,b,c port=1,2", "2 ports for 3 hosts"),
        (&"x".repeat(20_000), "the limit is"),
    ] {
        assert!(!expect_error(parse(text), wanted).is_transient(), "{text}");
    }
}
