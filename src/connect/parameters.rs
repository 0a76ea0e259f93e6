//! Which keys a connection string may have, and the variables that stand in for absent ones.

use std::collections::HashMap;
use std::path::PathBuf;
use std::str::FromStr;

use super::{Environment, syntax};

/// Each key that takes effect, with its variable if libpq has one.
const KEYS: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("gssencmode", "PGGSSENCMODE"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("keepalives", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("keepalives_count", ""),
    ("tcp_user_timeout", ""),
];

/// Keys of libpq that choose the server or tighten security, so that ignoring them would be wrong.
const UNSUPPORTED: &[(&str, &str, &str)] = &[
    ("service", "PGSERVICE", "write the service's host, user and dbname out"),
    ("sslpassword", "", "decrypt the key with `openssl pkey`"),
    ("sslcrl", "PGSSLCRL", "remove it to connect without a revocation check"),
    ("sslcrldir", "PGSSLCRLDIR", "remove it to connect without a revocation check"),
    ("require_auth", "PGREQUIREAUTH", "use channel_binding=require to insist on SCRAM"),
    ("requirepeer", "PGREQUIREPEER", "remove it and protect the socket's folder instead"),
];

/// Keys that hosts and ORMs add for their own drivers, in lower case.
const IGNORED: &[&str] = &[
    "client_encoding",
    "connection_limit",
    "currentschema",
    "fallback_application_name",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "pgbouncer",
    "pool",
    "prepare_threshold",
    "prepared_statement_cache_size",
    "prepared_statements",
    "preparethreshold",
    "rewritebatchedinserts",
    "schema",
    "socket_timeout",
    "sslcompression",
    "statement_cache_capacity",
    "statement_cache_size",
    "supa",
    "uselibpqcompat",
    "workaround",
];

/// Whether the node's own password and client certificate may fill in for absent ones.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Credentials {
    Inherited,
    Isolated,
}

/// The values of a connection string, merged with the environment's.
pub(super) struct Parameters<'a> {
    values: HashMap<&'static str, String>,
    pub(super) environment: &'a Environment,
    pub(super) credentials: Credentials,
}

impl<'a> Parameters<'a> {
    pub(super) fn read(
        text: &str,
        environment: &'a Environment,
        credentials: Credentials,
    ) -> Result<Self, String> {
        let mut values = HashMap::new();
        for (key, value) in syntax::read_pairs(text)? {
            if value.contains('\0') {
                return Err("a value contains a zero byte; write %25 for a %".into());
            }
            let (key, value) = translate(key.to_ascii_lowercase(), value);
            if let Some(key) = recognize(&key)?.filter(|_| !value.is_empty()) {
                values.insert(key, value);
            }
        }
        for &(key, variable) in KEYS {
            let is_credential = matches!(key, "password" | "passfile" | "sslcert" | "sslkey");
            let withheld = is_credential && credentials == Credentials::Isolated;
            if let Some(value) = environment.get(variable).filter(|_| !withheld) {
                values.entry(key).or_insert_with(|| value.to_owned());
            }
        }
        for (key, variable, fix) in UNSUPPORTED {
            let overridden = *key == "service" && values.contains_key("host");
            if environment.get(variable).is_some() && !overridden {
                return Err(format!("{variable} is set, and is not supported; {fix}"));
            }
        }
        Ok(Self { values, environment, credentials })
    }

    pub(super) fn password(&self) -> Option<String> {
        self.values.get("password").cloned()
    }

    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(|value| value.trim())
    }

    pub(super) fn list(&self, key: &str) -> Vec<&str> {
        self.text(key).map(|list| list.split(',').map(str::trim).collect()).unwrap_or_default()
    }

    /// No shell expands a `~` inside a URL, so it is done here.
    pub(super) fn path(&self, key: &str) -> Option<PathBuf> {
        let path = self.text(key)?;
        path.strip_prefix("~/").and_then(|rest| self.environment.in_home(rest)).or_else(|| Some(path.into()))
    }

    /// Where libpq looks for a credential that is not named.
    pub(super) fn default_credential(&self, path_in_home: &str) -> Option<PathBuf> {
        self.environment.in_home(path_in_home).filter(|_| self.credentials == Credentials::Inherited)
    }

    pub(super) fn number<T: FromStr>(&self, key: &str, default: T) -> Result<T, String> {
        let Some(value) = self.text(key) else { return Ok(default) };
        value.parse().map_err(|_| format!("{key} is {value:?}; it must be a whole number, 0 or more"))
    }

    pub(super) fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, String> {
        let Some(value) = self.text(key) else { return Ok(None) };
        let spelled = value.replace('_', "-");
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&spelled));
        chosen.map(|&(_, choice)| Some(choice)).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            format!("{key} is {value:?}; it must be one of {}", names.join(", "))
        })
    }
}

/// Turns other drivers' spellings into libpq's.
fn translate(key: String, value: String) -> (String, String) {
    let (key, value) = match (key.as_str(), value.to_ascii_lowercase().as_str()) {
        ("ssl", "true" | "1") | ("sslmode", "no-verify") => ("sslmode", "require".into()),
        ("ssl", "false" | "0") => ("sslmode", "disable".into()),
        ("ssl" | "ssl-mode", _) => ("sslmode", value),
        ("database", _) => ("dbname", value),
        ("username", _) => ("user", value),
        ("applicationname", _) => ("application_name", value),
        ("channelbinding", _) => ("channel_binding", value),
        ("connecttimeout", _) => ("connect_timeout", value),
        (key, _) => (key, value),
    };
    (key.to_owned(), value)
}

/// The key as `KEYS` has it, or `None` for one that is harmless to ignore.
fn recognize(key: &str) -> Result<Option<&'static str>, String> {
    let known = || KEYS.iter().map(|&(known, _)| known);
    if let Some(known) = known().find(|&known| known == key) {
        return Ok(Some(known));
    }
    if IGNORED.contains(&key) || key.starts_with("pool_") {
        return Ok(None);
    }
    if let Some((_, _, fix)) = UNSUPPORTED.iter().find(|(name, ..)| *name == key) {
        return Err(format!("{key} is not supported; {fix}"));
    }
    let nearest = known().map(|known| (strsim::damerau_levenshtein(key, known), known)).min();
    Err(match nearest {
        Some((..=2, nearest)) => format!("unknown key {key:?}; did you mean {nearest}?"),
        _ => format!("unknown key {key:?}; remove it, or pass a server setting as options=-c name=value"),
    })
}
