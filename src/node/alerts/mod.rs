//! Telling people: finding what the rules ask about, delivering it, and the ping of an outside monitor.

use std::sync::Arc;

use tokio::sync::watch;

use super::term::Term;
use crate::store::Error;

mod courier;
mod detector;
mod message;
mod ping;
mod web;

pub(super) use ping::PingSettings;

pub(super) fn begin(term: &Arc<Term>) {
    // The detector says when it has looked. While there are no rules it says nothing, and the others sleep.
    let (looked, looks) = watch::channel(());
    term.spawn(detector::detect(Arc::clone(term), looked));
    term.spawn(detector::review(Arc::clone(term), looks.clone()));
    term.spawn(courier::deliver(Arc::clone(term), looks));
    term.spawn(ping::ping(Arc::clone(term)));
}

/// The heartbeat reports an outage. A statement that the server refuses would otherwise silence alerts unseen.
fn complain(doing: &str, error: &Error) {
    if error.as_db_error().is_some() {
        tracing::warn!("cannot {doing}: {error}");
    } else {
        tracing::debug!("cannot {doing}: {error}");
    }
}
