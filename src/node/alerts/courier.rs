//! Delivers alerts, each channel on its own, so that one which hangs delays no other.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use reqwest::Method;
use tokio::sync::watch;
use tokio::time::sleep;

use super::{message, web};
use crate::connect::mail::{Mail, Mailer};
use crate::node::term::Term;
use crate::store::{Delivery, Destination};

/// Slack's limit for a web hook. It also gathers a flood into fewer messages.
const BETWEEN_MESSAGES_TO_PEOPLE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(super) async fn deliver(term: Arc<Term>, mut looks: watch::Receiver<()>) {
    // The settings were checked when the node started.
    let mailer = term.core.config.mailer().ok().flatten();
    let mut busy = HashSet::<String>::new();
    let mut sending = FuturesUnordered::new();
    loop {
        tokio::select! {
            Ok(()) = looks.changed() => {}
            Some(channel) = sending.next() => drop(busy.remove(&channel)),
            else => return,
        }
        if term.core.drain.is_cancelled() {
            continue;
        }
        let names: Vec<&str> = busy.iter().map(String::as_str).collect();
        let claimed = term.store.claim_alerts(term.me.id, mailer.is_some(), &names).await;
        for delivery in
            claimed.inspect_err(|error| super::complain("claim alerts", error)).unwrap_or_default()
        {
            let channel = delivery.channel.clone();
            busy.insert(channel.clone());
            let (for_task, mailer) = (Arc::clone(&term), mailer.clone());
            let task = async move { attempt(&for_task, mailer.as_ref(), &delivery).await };
            // Among the runs, so that a stopping node records what it has sent.
            sending.push(term.runs.spawn(term.over.clone().run_until_cancelled_owned(task)).map(|_| channel));
        }
    }
}

async fn attempt(term: &Term, mailer: Option<&Mailer>, delivery: &Delivery) {
    let Delivery { channel, alerts, destination } = delivery;
    let failure = send(term, mailer, delivery).await.err();
    match &failure {
        Some(error) => tracing::warn!(channel, "cannot deliver an alert, and will try again: {error}"),
        None => tracing::info!(channel, alerts = alerts.len(), "alert delivered"),
    }
    // Giving up here would have the message sent again.
    while term.store.record_delivery(term.me.id, alerts, failure.as_deref()).await.is_err() {
        sleep(RETRY_PAUSE).await;
    }
    if !matches!(destination, Destination::Webhook(_)) {
        term.core.drain.run_until_cancelled(sleep(BETWEEN_MESSAGES_TO_PEOPLE)).await;
    }
}

async fn send(term: &Term, mailer: Option<&Mailer>, delivery: &Delivery) -> Result<(), String> {
    let alerts = &delivery.alerts;
    let key = message::key(alerts);
    let (endpoint, body) = match &delivery.destination {
        Destination::Webhook(endpoint) => (endpoint, message::webhook(&alerts[0])),
        Destination::Slack(endpoint) => (endpoint, message::slack(alerts)),
        Destination::Email(to) => {
            let (subject, body) = message::mail(alerts);
            let mail = Mail { to, subject: &subject, body: &body, id: Some(&key) };
            return mailer
                .ok_or("this node has no --smtp-url")?
                .send(&mail)
                .await
                .map_err(|error| error.to_string());
        }
    };
    web::call(&term.core.config.kinds, endpoint, Method::POST, Some((&key, body))).await
}
