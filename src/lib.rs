//! A job scheduler whose source of truth is a PostgreSQL table.
//!
//! A row in `chime.cron_jobs` is a job. Commit an edit from any SQL client, and every running node follows it
//! within milliseconds. A node is the `pgchime run` process, or a [`Node`] inside your application, which can
//! also run your own async functions:
//!
//! ```no_run
//! #[derive(serde::Deserialize)]
//! struct Expire {
//!     days: i32,
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let node = pgchime::Node::builder("postgresql://app@localhost/shop")
//!     .handler("expire-carts", |ctx: pgchime::Context, args: Expire| async move {
//!         let sql = "DELETE FROM carts WHERE touched_at < $1::timestamptz - make_interval(days => $2)";
//!         let deleted = ctx.transaction().await?.execute(sql, &[&ctx.scheduled_for, &args.days]).await?;
//!         ctx.output(format!("{deleted} carts expired"));
//!         Ok(())
//!     })
//!     .start()
//!     .await?;
//! tokio::signal::ctrl_c().await?;
//! node.shutdown().await?;
//! # Ok(()) }
//! ```
//!
//! ```sql
//! SELECT chime.schedule('nightly-carts', '30 2 * * *', 'expire-carts',
//!                       kind => 'handler', task_data => '{"args": {"days": 30}}');
//! ```
//!
//! Every replica of the application can start a node. The database sees to it that each attempt starts once.
//!
//! | To | See |
//! |---|---|
//! | Register handlers and set up a node | [`NodeBuilder`] |
//! | Read a run's slot, write output, notice cancellation | [`Context`] |
//! | Commit writes exactly when the run succeeds | [`Transaction`] |
//! | Follow runs as they start and end | [`Node::events`] |
//! | Test jobs without waiting on the clock | `testing`, behind the feature of that name |
//! | Compute the slots of a cron expression | [`schedule`] |
//!
//! # Features
//!
//! With `default-features = false`, a node runs `sql`, `http`, `shell` and `handler` jobs.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cli` (default) | The `pgchime` binary |
//! | `web` (default) | The dashboard, the JSON API, health and metrics |
//! | `agent` (default) | The `agent` kind, `pgchime ask` and the MCP server |
//! | `testing` | A migrated database for each test, on a private PostgreSQL |
//! | `testcontainers` | The same in a container |

#![cfg_attr(
    not(all(feature = "cli", feature = "web", feature = "agent")),
    allow(dead_code, unused_imports, reason = "the front ends share queries, and each uses only some")
)]

pub mod connect;
pub mod schedule;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "web")]
pub mod web;

#[cfg(feature = "cli")]
mod import;
mod job;
mod kinds;
#[cfg(all(feature = "agent", feature = "cli"))]
mod mcp;
mod node;
mod registry;
mod store;
mod sync;
#[cfg(any(feature = "cli", feature = "web", feature = "agent"))]
mod tools;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use job::{JobKind, RunContext, RunStatus};
#[cfg(feature = "agent")]
pub use kinds::agent::{AgentSettings, ModelSettings};
pub use kinds::handler::{Context, HandlerResult, Transaction};
pub use node::{Health, Node, NodeBuilder, RunEvent};
pub use store::Error;
/// The driver whose rows and parameters a [`Transaction`] uses.
pub use tokio_postgres;
