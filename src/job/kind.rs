use std::fmt;

/// What a job's `command` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum JobKind {
    /// SQL statements.
    Sql,
    /// A URL to call.
    Http,
    /// A command line.
    Shell,
    /// The name of a function that an application registered.
    Handler,
    /// An instruction to a model.
    Agent,
}

impl JobKind {
    pub(crate) const ALL: [Self; 5] = [Self::Sql, Self::Http, Self::Shell, Self::Handler, Self::Agent];

    /// The name in `chime.cron_jobs.kind`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Sql => "sql",
            Self::Http => "http",
            Self::Shell => "shell",
            Self::Handler => "handler",
            Self::Agent => "agent",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.as_str() == name)
    }
}

impl fmt::Display for JobKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
