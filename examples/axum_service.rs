//! A web service that sends reminders, with the scheduler inside it. Run as many replicas as you like.
//!
//! ```sh
//! DATABASE_URL=postgresql://... cargo run --example axum_service
//! curl localhost:3000/reminders --json '{"user": "u1", "text": "Stand up", "in_seconds": 5}'
//! curl localhost:3000/inbox/u1
//! ```

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use pgchime::connect::{Target, describe};
use pgchime::{Context, HandlerResult, Node};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_postgres::Client;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Reply<T> = Result<T, (StatusCode, String)>;

#[derive(Deserialize)]
struct Reminder {
    user: String,
    text: String,
}

#[derive(Deserialize)]
struct NewReminder {
    #[serde(flatten)]
    reminder: Reminder,
    in_seconds: u32,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL; `pgchime dev` prints one")?;
    let listener = TcpListener::bind("127.0.0.1:3000").await?;
    println!("listening on http://{}", listener.local_addr()?);
    serve(&url, listener, async { drop(tokio::signal::ctrl_c().await) }).await
}

pub(crate) async fn serve(
    url: &str,
    listener: TcpListener,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Result<(), BoxError> {
    let db = Target::parse(url)?.connect().await?;
    db.batch_execute("CREATE TABLE IF NOT EXISTS inbox (id bigserial PRIMARY KEY, user_id text, body text)")
        .await?;

    let node = Node::builder(url).handler("remind", remind).start().await?;

    let app = Router::new().route("/reminders", post(add_reminder)).route("/inbox/{user}", get(inbox));
    axum::serve(listener, app.with_state(Arc::new(db))).with_graceful_shutdown(stop).await?;
    Ok(node.shutdown().await?)
}

/// The message commits with the run's success, so a crash can neither lose it nor deliver it twice.
async fn remind(ctx: Context, reminder: Reminder) -> HandlerResult {
    let sql = "INSERT INTO inbox (user_id, body) VALUES ($1, $2)";
    ctx.transaction().await?.execute(sql, &[&reminder.user, &reminder.text]).await?;
    Ok(())
}

/// A job is a row, so it can also be part of any transaction of the service's own.
async fn add_reminder(State(db): State<Arc<Client>>, Json(new): Json<NewReminder>) -> Reply<StatusCode> {
    let task_data = json!({"args": {"user": new.reminder.user, "text": new.reminder.text}});
    let sql = "INSERT INTO chime.cron_jobs (kind, command, task_data, run_at, delete_after)
               VALUES ('handler', 'remind', $1, now() + make_interval(secs => $2), '1 day')";
    db.execute(sql, &[&task_data, &f64::from(new.in_seconds)]).await.map_err(internal)?;
    Ok(StatusCode::CREATED)
}

async fn inbox(State(db): State<Arc<Client>>, Path(user): Path<String>) -> Reply<Json<Vec<String>>> {
    let rows = db.query("SELECT body FROM inbox WHERE user_id = $1 ORDER BY id", &[&user]).await;
    Ok(Json(rows.map_err(internal)?.iter().map(|row| row.get(0)).collect()))
}

fn internal(error: tokio_postgres::Error) -> (StatusCode, String) {
    eprintln!("{}", describe(&error));
    (StatusCode::INTERNAL_SERVER_ERROR, "the database refused the request".into())
}
