//! Live updates, as server-sent events. Each part is worked out once for all viewers, and only while there is one.
//!
//! The feed polls rather than listens, so it also works through a pooler and sees the runs of every node.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use axum::extract::{Query, State};
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::App;
use crate::store::Store;
use crate::store::overview::Status;

mod activity;
mod forecast;
mod overview;
mod timeline;

const POLL: Duration = Duration::from_millis(250);

/// The latest event of one name. A slow viewer skips to it, so nothing queues.
#[derive(Clone, Default)]
struct Part(watch::Sender<Option<Event>>);

impl Part {
    fn publish(&self, name: &str, value: &impl Serialize) {
        let event = Event::default().event(name).json_data(value).expect("our values are JSON");
        self.0.send_replace(Some(event));
    }

    fn follow(&self) -> impl Stream<Item = Event> + Send + use<> {
        let mut receiver = self.0.subscribe();
        receiver.mark_changed();
        let next = async |mut receiver: watch::Receiver<Option<Event>>| {
            receiver.changed().await.ok()?;
            let event = receiver.borrow_and_update().clone();
            Some((stream::iter(event), receiver))
        };
        stream::unfold(receiver, next).flatten()
    }
}

/// A task and what it publishes. It ends with its last viewer.
struct Source {
    parts: Vec<Part>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub(super) struct Feed {
    status: Mutex<Weak<Source>>,
    overview: Mutex<Weak<Source>>,
    /// `None` while the database does not answer, or nobody asks.
    latest: watch::Sender<Option<Status>>,
}

fn share(slot: &Mutex<Weak<Source>>, start: impl FnOnce() -> Source) -> Arc<Source> {
    let mut slot = slot.lock().expect("no panic under this lock");
    let source = slot.upgrade().unwrap_or_else(|| Arc::new(start()));
    *slot = Arc::downgrade(&source);
    source
}

impl Feed {
    fn status(&self, store: &Store) -> Arc<Source> {
        share(&self.status, || {
            self.latest.send_replace(None);
            let part = Part::default();
            let task = tokio::spawn(poll_status(store.clone(), part.clone(), self.latest.clone()));
            Source { parts: vec![part], _task: AbortOnDropHandle::new(task) }
        })
    }

    fn overview(&self, store: &Store) -> Arc<Source> {
        share(&self.overview, || {
            let parts = <[Part; 4]>::default();
            let task = tokio::spawn(overview::refresh(store.clone(), parts.clone(), self.latest.subscribe()));
            Source { parts: parts.into(), _task: AbortOnDropHandle::new(task) }
        })
    }
}

/// Publishes an edit at once, and otherwise each second.
async fn poll_status(store: Store, part: Part, latest: watch::Sender<Option<Status>>) {
    let mut published = None;
    loop {
        match store.status().await {
            Ok(status) => {
                let is_fresh = |(version, at): (i64, Instant)| {
                    version == status.global_version && at.elapsed() < 4 * POLL
                };
                if !published.is_some_and(is_fresh) {
                    part.publish("status", &status);
                    published = Some((status.global_version, Instant::now()));
                }
                latest.send_replace(Some(status));
            }
            Err(error) => {
                part.publish("outage", &error);
                latest.send_replace(None);
                published = None;
                sleep(3 * POLL).await;
            }
        }
        sleep(POLL).await;
    }
}

#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Wanted {
    /// Adds the events `attention`, `timeline`, `activity` and `forecast`, whose form may change in any release.
    #[serde(default)]
    overview: bool,
}

/// Follow the status
///
/// Server-sent events: `status` each second and after each edit, or `outage` while the database does not answer.
#[utoipa::path(get, path = "/events", tag = "status", params(Wanted),
               responses((status = 200, description = "A stream of events", content_type = "text/event-stream")))]
pub(super) async fn events(State(app): State<Arc<App>>, Query(wanted): Query<Wanted>) -> impl IntoResponse {
    let mut sources = vec![app.feed.status(&app.store)];
    sources.extend(wanted.overview.then(|| app.feed.overview(&app.store)));
    let parts =
        stream::select_all(sources.iter().flat_map(|source| &source.parts).map(|part| part.follow().boxed()));
    let closing = app.closing.clone();
    let viewing = async move {
        closing.cancelled().await;
        drop(sources);
    };
    let events =
        Sse::new(parts.take_until(viewing).map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default());
    // nginx would otherwise hold events back until its buffer is full.
    ([("x-accel-buffering", "no")], events)
}
