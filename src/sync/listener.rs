//! The LISTEN connection. Any role can notify, so a notification is only ever a reason to look.

use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_postgres::AsyncMessage;

use crate::store::{Error, Result, Store};

const PING_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Hint {
    /// These jobs changed, and perhaps others.
    Jobs(Vec<i64>),
    /// Runs are pending.
    Runs,
    /// A run is to be cancelled.
    Cancel,
    /// A backfill was asked for, or cancelled.
    Backfills,
    /// A node came or went.
    Nodes,
    /// The listener is connected, so whatever happened before may have gone unheard.
    Connected,
    /// Whether a notification sent from another connection arrives.
    Hearing(bool),
}

/// Listens for good, reconnecting whenever the connection fails or a ping goes unheard.
pub(crate) async fn listen(store: &Store, ping_every: Duration, hint: impl Fn(Hint) + Sync) {
    let mut pause = Duration::ZERO;
    let mut was_deaf = false;
    loop {
        let mut heard = false;
        let Err(trouble) = listen_once(store, ping_every, &hint, &mut heard).await;
        hint(Hint::Hearing(false));
        was_deaf &= !heard;
        pause = match trouble {
            _ if heard => Duration::from_millis(50),
            Trouble::Deaf => (pause * 2).clamp(Duration::from_secs(1), LONGEST_PAUSE),
            Trouble::Failed(_) => Duration::from_millis(500),
        };
        match trouble {
            Trouble::Deaf if heard => tracing::warn!("the listener's connection went silent; reconnecting"),
            Trouble::Deaf if !std::mem::replace(&mut was_deaf, true) => tracing::warn!(
                "notifications do not arrive, as happens behind a transaction pooler such as PgBouncer. Scheduling stays \
                 correct: edits are found by polling the global version. A direct connection applies them at once."
            ),
            Trouble::Failed(error) if heard => tracing::warn!("the listener lost its connection: {error}"),
            _ => {}
        }
        sleep(pause).await;
    }
}

enum Trouble {
    Deaf,
    Failed(Error),
}

async fn listen_once(
    store: &Store,
    ping_every: Duration,
    hint: &(impl Fn(Hint) + Sync),
    heard: &mut bool,
) -> Result<std::convert::Infallible, Trouble> {
    let target = store.target().with_application_name("pgchime listener");
    let (client, mut connection) = target.open().await.map_err(|error| Trouble::Failed(error.into()))?;
    let ping = format!("ping {}", rand::random::<u64>());
    let (pong, mut pongs) = watch::channel(());

    // Never waits on anything but the socket: a listener that stops reading makes the server's queue grow.
    let drain = async {
        let mut messages = stream::poll_fn(|cx| connection.poll_message(cx));
        while let Some(message) = messages.next().await {
            match message? {
                AsyncMessage::Notification(note) if note.payload() == ping => pong.send_replace(()),
                AsyncMessage::Notification(note) => parse(note.payload()).into_iter().for_each(hint),
                _ => {}
            }
        }
        Err::<(), _>(Error::Refused("the server closed the connection".into()))
    };
    let check = async {
        let listening = timeout(PING_PATIENCE * 5, client.batch_execute("LISTEN chime")).await;
        listening.map_err(|_| Trouble::Deaf)?.map_err(|error| Trouble::Failed(error.into()))?;
        hint(Hint::Connected);
        loop {
            // From another connection: one's own notification gets through a pooler that drops all others.
            if store.notify(&ping).await.is_ok() {
                timeout(PING_PATIENCE, pongs.changed()).await.map_err(|_| Trouble::Deaf)?.ok();
                if !std::mem::replace(heard, true) {
                    hint(Hint::Hearing(true));
                }
            }
            sleep(ping_every).await;
        }
    };
    tokio::select! {
        biased;
        Err(error) = drain => Err(Trouble::Failed(error)),
        trouble = check => trouble,
    }
}

fn parse(payload: &str) -> Option<Hint> {
    let mut words = payload.split(' ');
    match words.next()? {
        "ping" => None,
        "runs" => Some(Hint::Runs),
        "cancel" => Some(Hint::Cancel),
        "backfills" => Some(Hint::Backfills),
        "nodes" => Some(Hint::Nodes),
        _ => Some(Hint::Jobs(words.filter_map(|id| id.parse().ok()).collect())),
    }
}
