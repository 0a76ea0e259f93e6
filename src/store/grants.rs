//! What `chime.grant_access` gave a role.

use tokio_postgres::types::Type;
use url::Url;

use super::{Result, Store};
use crate::job::JobKind;

/// What the jobs of a role that is no admin may use. The default allows nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Grant {
    kinds: Vec<String>,
    secrets: Vec<String>,
    hosts: Vec<String>,
}

impl Grant {
    /// These hosts, and nothing else.
    #[cfg(feature = "agent")]
    pub(crate) fn of_hosts(hosts: &[String]) -> Self {
        Self { hosts: hosts.to_vec(), ..Self::default() }
    }

    pub(crate) fn allows_kind(&self, kind: JobKind) -> bool {
        kind != JobKind::Shell && self.kinds.iter().any(|granted| granted == kind.as_str())
    }

    pub(crate) fn allows_secret(&self, name: &str) -> bool {
        self.secrets.iter().any(|granted| granted.eq_ignore_ascii_case(name))
    }

    /// The same rule as `chime.host_is_granted`, which can only judge a URL as it is written.
    pub(crate) fn allows_url(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or("").trim_end_matches('.');
        let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or(0));
        self.hosts.iter().any(|granted| match granted.strip_prefix('*') {
            Some(ending) => host.ends_with(ending) || with_port.ends_with(ending),
            None => *granted == host || *granted == with_port,
        })
    }
}

impl Store {
    pub(crate) async fn grant_of(&self, role: &str) -> Result<Grant> {
        let sql = "SELECT kinds, secrets, hosts FROM chime.grant_of($1)";
        let row = self.query_one(sql, &[(&role, Type::TEXT)]).await?;
        Ok(Grant { kinds: row.try_get(0)?, secrets: row.try_get(1)?, hosts: row.try_get(2)? })
    }
}
