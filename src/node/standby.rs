//! Checks on slots that another node should have started, and takes those that it has not.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use super::dispatcher::Message;
use super::lock;
use super::term::Term;
use crate::registry::Handle;
use crate::store::Cursor;

const PAGE: usize = 5000;

pub(super) async fn check_cursors(term: Arc<Term>, mut checks: UnboundedReceiver<Handle>) {
    let mut handles = Vec::new();
    while checks.recv_many(&mut handles, PAGE).await > 0 {
        let (handles, ids): (Vec<Handle>, Vec<i64>) = {
            let registry = lock(&term.registry);
            handles.drain(..).filter_map(|handle| Some((handle, registry.get(handle)?.id))).unzip()
        };
        let asked_at = term.clock.now();
        let cursors = loop {
            match term.store.read_cursors(&ids).await {
                Ok(cursors) => break cursors,
                Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        };

        let mut neglected = Vec::new();
        let mut registry = lock(&term.registry);
        for (handle, Cursor { fingerprint, next_slot }) in handles.into_iter().zip(cursors) {
            let Some(entry) = registry.get(handle) else { continue };
            if fingerprint != Some(entry.fingerprint) {
                term.review(entry.id, true);
            } else if next_slot != entry.slot() || entry.due().is_none_or(|due| due > asked_at) {
                registry.arm(handle, next_slot);
            } else {
                neglected.push(handle);
            }
        }
        let _ = term.send.dispatcher.send(Message::Neglected(neglected));
    }
}
