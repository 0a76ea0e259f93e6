//! A node's queries about alerts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio_postgres::types::{Json, Type};

use super::values::{Cells, column};
use super::{Params, Result, Store};
use crate::job::Time;
use crate::schedule::Schedule;

/// One alert, with the fields that a web hook is sent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Alert {
    pub id: i64,
    /// The same in every attempt to deliver it.
    pub key: String,
    pub event: String,
    pub condition: Option<String>,
    pub rule_id: Option<i64>,
    pub job_id: Option<i64>,
    pub job_name: Option<String>,
    pub run_id: Option<i64>,
    /// Our own words, which follow the job's name.
    pub summary: String,
    pub detail: Option<String>,
    pub created_at: Time,
    pub database: String,
    pub environment: Option<String>,
}

pub(crate) enum Destination {
    Webhook(Endpoint),
    Slack(Endpoint),
    Email(Vec<String>),
}

/// With its references to secrets not yet expanded.
pub(crate) struct Endpoint {
    pub url: String,
    pub headers: BTreeMap<String, String>,
}

/// The alerts of one message, which this node has claimed.
pub(crate) struct Delivery {
    pub channel: String,
    pub destination: Destination,
    pub alerts: Vec<Alert>,
}

/// A job that has had a slot since its last success, and a rule that watches for that.
pub(crate) struct Unsuccessful {
    pub job_id: i64,
    rule_id: i64,
    pub periods: i32,
    pub since: Time,
    pub read_at: Time,
    /// `None` when it is not valid.
    pub schedule: Option<Schedule>,
}

impl Store {
    /// Returns whether there is anything to watch or to deliver.
    pub(crate) async fn detect_alerts(&self, node: i64) -> Result<bool> {
        Ok(self.query_one("SELECT chime.detect_alerts($1)", &[(&node, Type::INT8)]).await?.try_get(0)?)
    }

    /// How many incidents stay open, or `None` when it was another node's turn.
    pub(crate) async fn review_incidents(&self, node: i64) -> Result<Option<i64>> {
        Ok(self.query_one("SELECT chime.review_incidents($1)", &[(&node, Type::INT8)]).await?.try_get(0)?)
    }

    /// In the order of job ids. A page never ends within a job's rules, so it may exceed `page`.
    pub(crate) async fn jobs_without_success(&self, after: i64, page: usize) -> Result<Vec<Unsuccessful>> {
        let params: &Params<'_> = &[(&after, Type::INT8), (&(page as i32), Type::INT4)];
        let rows = self.query("SELECT * FROM chime.jobs_without_success($1, $2)", params).await?;
        let read = |row| {
            let mut cells = Cells::of(row);
            Ok(Unsuccessful {
                job_id: cells.take()?,
                rule_id: cells.take()?,
                periods: cells.take()?,
                since: cells.time()?.unwrap_or_default(),
                read_at: cells.time()?.unwrap_or_default(),
                schedule: Schedule::new(cells.schedule_columns()?).ok(),
            })
        };
        rows.iter().map(read).collect()
    }

    /// False when it was another node's turn.
    pub(crate) async fn alert_no_success(&self, node: i64, late: &[Unsuccessful]) -> Result<bool> {
        let params: &Params<'_> = &[
            (&node, Type::INT8),
            (&column(late, |job| job.job_id), Type::INT8_ARRAY),
            (&column(late, |job| job.rule_id), Type::INT8_ARRAY),
            (&column(late, |job| job.since), Type::TIMESTAMPTZ_ARRAY),
        ];
        Ok(self.query_one("SELECT chime.alert_no_success($1, $2, $3, $4)", params).await?.try_get(0)?)
    }

    pub(crate) async fn claim_alerts(
        &self,
        node: i64,
        can_mail: bool,
        busy: &[&str],
    ) -> Result<Vec<Delivery>> {
        let params: &Params<'_> = &[(&node, Type::INT8), (&can_mail, Type::BOOL), (&busy, Type::TEXT_ARRAY)];
        let rows = self.query("SELECT * FROM chime.claim_alerts($1, $2, $3)", params).await?;
        let read = |row| {
            let mut cells = Cells::of(row);
            let (channel, kind, url, addresses) =
                (cells.take()?, cells.take()?, cells.take()?, cells.take()?);
            let endpoint = Endpoint { url, headers: cells.take::<Json<_>>()?.0 };
            let destination = match kind {
                "email" => Destination::Email(addresses),
                "slack" => Destination::Slack(endpoint),
                _ => Destination::Webhook(endpoint),
            };
            Ok(Delivery { channel, destination, alerts: cells.take::<Json<_>>()?.0 })
        };
        rows.iter().map(read).collect()
    }

    pub(crate) async fn record_delivery(
        &self,
        node: i64,
        alerts: &[Alert],
        failure: Option<&str>,
    ) -> Result<()> {
        let params: &Params<'_> = &[
            (&node, Type::INT8),
            (&column(alerts, |alert| alert.id), Type::INT8_ARRAY),
            (&failure, Type::TEXT),
        ];
        self.query("SELECT chime.record_delivery($1, $2, $3)", params).await.map(drop)
    }
}
