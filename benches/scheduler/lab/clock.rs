//! The server runs on this machine, so its clock is ours.

use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::{DateTime, SubsecRound, Utc};

pub(crate) type Time = DateTime<Utc>;

/// It passes only when something is broken.
const PATIENCE: Duration = Duration::from_secs(300);

/// The first whole second that is at least `lead` away.
pub(crate) fn second_after(lead: Duration) -> Time {
    (Utc::now() + lead).trunc_subsecs(0) + Duration::from_secs(1)
}

pub(crate) async fn sleep_until(time: Time) {
    tokio::time::sleep((time - Utc::now()).to_std().unwrap_or_default()).await;
}

pub(crate) fn millis_between(from: Time, to: Time) -> f64 {
    (to - from).as_seconds_f64() * 1e3
}

pub(crate) fn literal(time: Time) -> String {
    format!("timestamptz '{time:?}'")
}

/// Polls until `happened`. Polling takes from what is being measured, so the caller chooses the pause.
pub(crate) async fn wait_for(
    what: &str,
    pause: Duration,
    mut happened: impl AsyncFnMut() -> Result<bool>,
) -> Result<()> {
    let deadline = Utc::now() + PATIENCE;
    while !happened().await? {
        ensure!(Utc::now() < deadline, "gave up after {PATIENCE:?} of waiting for: {what}");
        tokio::time::sleep(pause).await;
    }
    Ok(())
}
