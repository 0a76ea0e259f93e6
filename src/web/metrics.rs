//! Prometheus metrics of one node. Labels are kinds and statuses only, so the series stay few at any number
//! of jobs, and a scrape asks nothing of the database.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use futures::StreamExt;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Registry, Unit};
use tokio_util::sync::CancellationToken;

use super::App;
use crate::{Health, JobKind, Node, RunEvent, RunStatus};

const LATENESS_BUCKETS: [f64; 12] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0];
const DURATION_BUCKETS: [f64; 12] =
    [0.005, 0.025, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14400.0];

type Label = [(&'static str, &'static str); 1];

/// A node, as far as the health and metrics endpoints know it.
pub(super) struct Observed {
    gauges: Gauges,
    registry: Registry,
}

impl Observed {
    /// Counts the node's runs until it stops, and then cancels `stopped`.
    pub(super) fn start(node: &Node, stopped: CancellationToken) -> Self {
        let gauges = Gauges(Arc::new(node.health_reader()));
        let mut registry = Registry::with_prefix("pgchime");
        registry.register("build", "The version", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
        registry.register_collector(Box::new(gauges.clone()));
        let runs = Runs::register(&mut registry);
        let mut events = node.events();
        tokio::spawn(async move {
            while let Some(event) = events.next().await {
                runs.count(&event);
            }
            stopped.cancel();
        });
        Self { gauges, registry }
    }

    pub(super) fn health(&self) -> Health {
        self.gauges.0()
    }
}

struct Runs {
    outcomes: Family<Label, Counter>,
    lateness: Histogram,
    duration: Family<Label, Histogram>,
}

impl Runs {
    fn register(registry: &mut Registry) -> Self {
        let runs = Self {
            outcomes: Family::default(),
            lateness: Histogram::new(LATENESS_BUCKETS),
            duration: Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS)),
        };
        // A series that first appears with its first failure would show no increase.
        for status in RunStatus::ALL.into_iter().filter(|status| status.is_final()) {
            runs.outcomes.get_or_create(&[("status", status.as_str())]).inc_by(0);
        }
        registry.register(
            "runs",
            "Runs that ended, and slots that were skipped or missed",
            runs.outcomes.clone(),
        );
        let help = "How long after its time a scheduled slot started";
        registry.register_with_unit("run_lateness", help, Unit::Seconds, runs.lateness.clone());
        registry.register_with_unit(
            "run_duration",
            "How long runs took",
            Unit::Seconds,
            runs.duration.clone(),
        );
        runs
    }

    fn count(&self, event: &RunEvent) {
        if event.status.is_final() {
            self.outcomes.get_or_create(&[("status", event.status.as_str())]).inc_by(event.slots);
        } else if let Some(lateness) = event.lateness {
            self.lateness.observe(lateness.as_secs_f64());
        }
        if let Some((kind, duration)) = event.kind.map(JobKind::as_str).zip(event.duration) {
            self.duration.get_or_create(&[("kind", kind)]).observe(duration.as_secs_f64());
        }
    }
}

#[derive(Clone)]
struct Gauges(Arc<dyn Fn() -> Health + Send + Sync>);

impl std::fmt::Debug for Gauges {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0().fmt(f)
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let health = self.0();
        let mut put = |name, help, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        let gauge = |value: usize| ConstGauge::new(value as i64);
        put("ready", "1 while the node fires jobs.", &gauge(health.not_ready.is_none().into()))?;
        put("listening", "1 while notifications arrive.", &gauge(health.listening.into()))?;
        put("jobs", "Jobs in the registry.", &gauge(health.jobs))?;
        put("running", "Runs in progress on this node.", &gauge(health.running))?;
        put(
            "backlog",
            "Due slots and pending runs that wait for room on this node.",
            &gauge(health.backlog),
        )?;
        let help = "Reconciliations that found an edit which no notification had brought.";
        put("reconcile_drifts", help, &ConstCounter::new(health.drifts))
    }
}

pub(super) async fn scrape(State(app): State<Arc<App>>) -> impl IntoResponse {
    let (mut body, empty) = (String::new(), Registry::default());
    text::encode(&mut body, app.node.as_ref().map_or(&empty, |node| &node.registry))
        .expect("writing to a string cannot fail");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
}
