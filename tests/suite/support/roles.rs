//! Roles other than the schema's owner, and nodes that can log in as them.

use std::io::Write;

use tempfile::NamedTempFile;

use super::{Db, NodeProcess, Sql, pgchime, server};

const PASSWORD: &str = "role-password";

/// A login role of a test's own. It dereferences to a connection as that role.
pub(crate) struct Role {
    pub name: String,
    pub url: String,
    sql: Sql,
}

impl std::ops::Deref for Role {
    type Target = Sql;

    fn deref(&self) -> &Sql {
        &self.sql
    }
}

impl Db {
    /// Roles belong to the whole server, so the database's name is added to `name`.
    pub(crate) async fn role(&self, name: &str) -> Role {
        let name = format!("{name}_{}", self.name);
        self.superuser().await.exec(&format!("CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")).await;
        let url = server().await.url_as(&name, PASSWORD, &self.name);
        Role { sql: Sql::connect(&url).await, name, url }
    }

    /// A new role, with these further arguments to `chime.grant_access`.
    pub(crate) async fn granted_role(&self, name: &str, grant: &str) -> Role {
        let role = self.role(name).await;
        self.exec(&format!("SELECT chime.grant_access('{}', {grant})", role.name)).await;
        role
    }

    /// A node with more environment variables.
    pub(crate) async fn node_with(&self, args: &[&str], variables: &[(&str, &str)]) -> NodeProcess {
        let mut command = pgchime();
        command.env("DATABASE_URL", &self.url).envs(variables.iter().copied());
        NodeProcess::spawn(command.arg("run").args(args)).ready().await
    }

    /// A node whose password file, which must outlive it, serves every `Role`.
    pub(crate) async fn node_for_roles(&self, variables: &[(&str, &str)]) -> (NodeProcess, NamedTempFile) {
        let mut file = NamedTempFile::new().unwrap();
        writeln!(file, "*:*:*:*:{PASSWORD}").unwrap();
        let variables = [variables, &[("PGPASSFILE", file.path().to_str().unwrap())]].concat();
        (self.node_with(&[], &variables).await, file)
    }
}

impl Sql {
    /// Creates or replaces a job that runs on demand.
    pub(crate) async fn define(&self, name: &str, kind: &str, command: &str, task_data: &str) {
        self.exec(&format!(
            "SELECT chime.schedule($n${name}$n$, NULL, $c${command}$c$, '{kind}', task_data => $d${task_data}$d$)"
        ))
        .await;
    }

    /// Defines the job `j`, runs it, and returns `status|output|error`.
    pub(crate) async fn try_job(&self, kind: &str, command: &str, task_data: &str) -> String {
        self.define("j", kind, command, task_data).await;
        self.run_now("j").await
    }

    /// The message and hint of a statement that must fail.
    pub(crate) async fn refusal(&self, sql: &str) -> String {
        let error = self.error(sql).await;
        format!("{} {}", error.message(), error.hint().unwrap_or(""))
    }
}
