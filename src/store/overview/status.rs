//! The installation as a whole.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;
use utoipa::ToSchema;

use crate::store::{Answer, LiveNode, Store};

/// The nodes, the global version and the latest edits.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub(crate) struct Status {
    /// By the database's clock.
    pub now: DateTime<Utc>,
    pub database: String,
    pub environment: Option<String>,
    pub global_version: i64,
    /// Who called `pause_all`, while that holds.
    pub paused_by: Option<String>,
    #[serde(skip_deserializing)]
    pub nodes: Vec<LiveNode>,
    pub edits: Vec<Edit>,
}

/// A row of `chime.job_changes`, without the job's columns.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub(crate) struct Edit {
    pub job_id: i64,
    pub job_name: String,
    pub operation: String,
    pub changed_by: String,
    pub changed_at: DateTime<Utc>,
}

/// What a job's columns may refer to.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub(crate) struct Choices {
    /// Those that live nodes have.
    handlers: Vec<String>,
    labels: Vec<String>,
    concurrency_groups: Vec<String>,
    task_options: Vec<TaskOption>,
}

/// A key of `task_data`.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
struct TaskOption {
    kind: String,
    key: String,
    json_types: Vec<String>,
    meaning: String,
}

impl Store {
    pub(crate) async fn status(&self) -> Answer<Status> {
        let select = "
            SELECT clock_timestamp() AS now, current_database() AS database, chime.global_version(),
                   (SELECT environment FROM chime.settings),
                   (SELECT paused_by FROM chime.settings WHERE chime.all_paused()),
                   ARRAY(SELECT to_json(e) FROM (SELECT job_id, job_name, operation, changed_by, changed_at
                                                 FROM chime.job_changes ORDER BY id DESC LIMIT 5) e) AS edits";
        Ok(Status { nodes: self.live_nodes().await?, ..self.record(select, &[]).await? })
    }

    /// The ids of a job's backfills that are unfinished or have just ended.
    pub(crate) async fn current_backfills(&self, job_id: i64) -> Answer<Vec<i64>> {
        let select = "SELECT id FROM chime.backfills
                      WHERE job_id = $1 AND (finished_at IS NULL OR finished_at > now() - interval '10 minutes')
                      ORDER BY finished_at DESC, id LIMIT 10";
        self.query(select, &[(&job_id, Type::INT8)]).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    pub(crate) async fn choices(&self) -> Answer<Choices> {
        let select = "
            SELECT ARRAY(SELECT DISTINCT name FROM chime.handlers ORDER BY 1) AS handlers,
                   ARRAY(SELECT DISTINCT unnest(labels) FROM chime.nodes ORDER BY 1) AS labels,
                   ARRAY(SELECT name FROM chime.concurrency_groups ORDER BY 1 LIMIT 1000) AS concurrency_groups,
                   ARRAY(SELECT o FROM chime.task_options o) AS task_options";
        self.record(select, &[]).await
    }
}
