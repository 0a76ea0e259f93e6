//! The `handler` kind: async functions that an application registered.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::{Failure, Kind, Run, Success};

mod context;
mod sessions;
mod threads;
mod transaction;

pub use context::Context;
pub(crate) use sessions::Sessions;
use threads::Threads;
pub use transaction::Transaction;

/// What a handler returns. `?` turns any error, and any string, into its error.
pub type HandlerResult = Result<(), Box<dyn Error + Send + Sync>>;

/// A registered function, with the decoding of its arguments.
#[derive(Clone)]
pub(crate) struct Handler(
    Arc<dyn Fn(Context) -> Result<BoxFuture<'static, HandlerResult>, Failure> + Send + Sync>,
);

impl Handler {
    pub(crate) fn new<Args, Work>(function: impl Fn(Context, Args) -> Work + Send + Sync + 'static) -> Self
    where
        Args: DeserializeOwned,
        Work: Future<Output = HandlerResult> + Send + 'static,
    {
        Self(Arc::new(move |context| {
            let args = decode(&context.args)?;
            Ok(Box::pin(function(context, args)))
        }))
    }

    async fn call(self, context: Context) -> Result<(), Failure> {
        self.0(context)?.await.map_err(|error| Failure::new(with_causes(&*error)))
    }
}

fn decode<Args: DeserializeOwned>(args: &RawValue) -> Result<Args, Failure> {
    let json = args.get();
    // A job without arguments has `{}`, which `()` and an `Option` of a struct know only as null.
    let absent = || (json == "{}").then(|| serde_json::from_str("null").ok()).flatten();
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).or_else(|error| {
        absent().ok_or_else(|| {
            let (wanted, given) = (std::any::type_name::<Args>(), &json[..json.floor_char_boundary(200)]);
            Failure::new(format!(
                "the args do not fit the handler's type {wanted}: {error}. They are {given}. Set them under \"args\" in task_data."
            ))
        })
    })
}

/// Many errors say little by themselves, and others repeat their cause.
fn with_causes(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source()).take(32);
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| match text.contains(&cause) {
        true => text,
        false => format!("{text}: {cause}"),
    })
}

pub(crate) struct HandlerKind {
    handlers: BTreeMap<String, Handler>,
    sessions: Arc<Sessions>,
    threads: Threads,
}

impl HandlerKind {
    pub(crate) fn new(handlers: BTreeMap<String, Handler>, sessions: Sessions) -> Self {
        Self { handlers, sessions: Arc::new(sessions), threads: Threads::new() }
    }
}

impl Kind for HandlerKind {
    fn run<'a>(&'a self, run: &'a Run) -> BoxFuture<'a, Result<Success, Failure>> {
        Box::pin(async move {
            let name = &run.started.command;
            let missing = || Failure::new(format!("this node has no handler \"{name}\""));
            let handler = self.handlers.get(name).ok_or_else(missing)?.clone();
            let transaction = transaction::Owner::new(&self.sessions, run);
            let mut work = self.threads.spawn(handler.call(Context::new(run, transaction.handle())));
            let result = tokio::select! {
                biased;
                () = run.stopped() => {
                    transaction.terminate().await;
                    work.await
                }
                result = &mut work => result,
                failure = transaction.silence() => return Err(failure),
            };
            tokio::select! {
                biased;
                () = run.stopped() => {
                    transaction.terminate().await;
                    Err(Failure::new("stopped"))
                }
                ending = transaction.end(run, result) => ending,
                failure = transaction.silence() => Err(failure),
            }
        })
    }

    fn stop_grace(&self) -> Duration {
        Duration::from_secs(3)
    }
}
