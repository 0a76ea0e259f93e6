//! Runs several jobs on one session through `chime.run_batch`, when more are due than there are
//! sessions. A slow one holds up the others only until the batch's deadline; they then go back to the queue.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_postgres::types::{Json, Type};

use super::session::{RESET, failure, notice_line};
use super::{Checkout, Session, SqlKind};
use crate::job::script::{Batched, Script};
use crate::job::{RunStatus, Time};
use crate::kinds::{Outcome, Output, Run, Success};
use crate::store::{Result, StartedRun};

/// Starts each command, so that a notice's context says whose it is.
const TAG: &str = "/* pgchime run ";

pub(crate) struct Batch {
    pub runs: Vec<Run>,
    /// No run but the first begins after this, on the database's clock and on ours.
    pub deadline: (Time, Instant),
}

pub(crate) enum Fate {
    /// With the notices that its recorded output lacks.
    Ended(Outcome, Option<String>),
    /// It never began, and is pending again.
    Released,
}

impl Batch {
    /// The registry only guesses this: the definition that the start saw decides.
    pub(crate) fn admits(run: &StartedRun) -> bool {
        run.options.is_none()
            && run.timeout.is_none()
            && run.tenant.is_none()
            && Script::parse(&run.command).is_batchable()
    }
}

type Notices = Arc<Mutex<HashMap<i64, Output>>>;

impl SqlKind {
    /// Reports each run's fate as soon as it is known.
    pub(crate) async fn run_batch(&self, mut place: Checkout, batch: &Batch, report: impl Fn(&Run, Fate)) {
        let (runs, session, notices) = (&batch.runs[..], place.begin(), Notices::default());
        collect_notices(session, &notices);
        let notices_of =
            |run: &Run| notices.lock().expect("no panic under this lock").remove(&run.id())?.text();
        let succeed = |runs: &[Run]| {
            for run in runs {
                report(run, Fate::Ended(run.outcome(Ok(Success::Committed)), notices_of(run)));
            }
        };
        let released = |runs: &[Run]| runs.iter().for_each(|run| report(run, Fate::Released));

        let too_late = batch.deadline.1 + Duration::from_millis(2);
        let clean = {
            let mut call = pin!(call(session, batch));
            let answer = timeout_at(too_late, &mut call).await.ok();
            if let Some(Ok(done)) = answer {
                succeed(&runs[..done]);
                self.release(&runs[done..]).await;
                released(&runs[done..]);
                true
            } else {
                // Without a word from the server, the batch may be going on.
                if matches!(&answer, Some(Err(error)) if failure(error).status == RunStatus::Lost) {
                    sleep_until(too_late).await;
                }
                let (ids, tokens) = keys(runs);
                let done = persist(|| self.store.cut_batch(self.node_id, &ids, &tokens)).await;
                succeed(&runs[..done]);
                released(runs.get(done + 1..).unwrap_or_default());

                let current = runs.get(done);
                let answer = match (answer, current) {
                    (Some(answer), _) => Ok(answer),
                    (None, current) => {
                        self.supervise(session, current.unwrap_or(&runs[0]), || None, call).await
                    }
                };
                let clean = match &answer {
                    Ok(Ok(_)) => true,
                    Ok(Err(_)) => matches!(
                        tokio::time::timeout(self.patience, session.client.batch_execute(RESET)).await,
                        Ok(Ok(()))
                    ),
                    Err(_) => false,
                };
                match (current, answer.and_then(|answer| answer.map_err(|error| failure(&error)))) {
                    (None, _) => {}
                    (Some(_), Ok(in_the_end)) if in_the_end > done => succeed(&runs[done..=done]),
                    (Some(_), Ok(_)) => {
                        self.release(&runs[done..=done]).await;
                        released(&runs[done..=done]);
                    }
                    (Some(run), Err(failure)) => {
                        notices_of(run).inspect(|text| run.output.line(text));
                        report(run, Fate::Ended(run.outcome(Err(failure)), None));
                    }
                }
                clean
            }
        };
        if clean {
            place.mark_clean();
        }
    }

    pub(crate) async fn release(&self, runs: &[Run]) {
        if !runs.is_empty() {
            let (ids, tokens) = keys(runs);
            persist(|| self.store.release_runs(self.node_id, &ids, &tokens)).await;
        }
    }
}

/// Returns how many of the runs it ran.
async fn call(session: &Session, batch: &Batch) -> Result<usize, tokio_postgres::Error> {
    let started = || batch.runs.iter().map(|run| &run.started);
    let (ids, tokens) = keys(&batch.runs);
    let (commands, scripts): (Vec<_>, Vec<_>) = started()
        .map(|run| {
            let steps: Vec<_> =
                Script::parse(&run.command).statements.iter().map(|it| (it.batched(), it.text)).collect();
            let (command, script) = match steps[..] {
                [(Some(Batched::Write), text)] => (text, None),
                _ => ("SELECT chime.run_script($1)", Some(Json(steps))),
            };
            (format!("{TAG}{} */ {command}", run.context.run_id), script)
        })
        .unzip();
    let contexts: Vec<_> =
        started().map(|run| serde_json::to_string(&run.context).expect("plain data")).collect();
    let row = session
        .client
        .query_typed_one(
            "CALL chime.run_batch($1, $2, $3, $4, $5, $6, $7, $8, $9, 0)",
            &[
                (&ids, Type::INT8_ARRAY),
                (&tokens, Type::INT8_ARRAY),
                (&started().map(|run| run.job_id).collect::<Vec<_>>(), Type::INT8_ARRAY),
                (&started().map(|run| run.fingerprint).collect::<Vec<_>>(), Type::INT8_ARRAY),
                (&commands, Type::TEXT_ARRAY),
                (&scripts, Type::JSONB_ARRAY),
                (&contexts, Type::TEXT_ARRAY),
                (&started().map(|run| run.timezone.as_deref()).collect::<Vec<_>>(), Type::TEXT_ARRAY),
                (&batch.deadline.0, Type::TIMESTAMPTZ),
            ],
        )
        .await?;
    Ok(row.try_get::<_, i32>(0)? as usize)
}

fn collect_notices(session: &Session, notices: &Notices) {
    let notices = Arc::clone(notices);
    session.send_notices_to(Some(Box::new(move |notice| {
        let run_id =
            notice.where_().and_then(|stack| stack.rsplit_once(TAG)?.1.split_once(' ')?.0.parse().ok());
        if let Some(run_id) = run_id {
            notices
                .lock()
                .expect("no panic under this lock")
                .entry(run_id)
                .or_default()
                .line(&notice_line(&notice));
        }
    })));
}

fn keys(runs: &[Run]) -> (Vec<i64>, Vec<i64>) {
    runs.iter().map(|run| (run.id(), run.started.token)).unzip()
}

/// Tries until the database answers. If it never does, the lease ends, and this task with it.
async fn persist<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(answer) => return answer,
            Err(error) => tracing::debug!("cannot return runs to the queue yet: {error}"),
        }
        sleep(Duration::from_millis(200)).await;
    }
}
