//! An application that embeds the library with a handler that does nothing. The benchmark starts it as a child.

use std::sync::Mutex;

use anyhow::Result;
use pgchime::{Context, Node};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};

pub(crate) const HANDLER: &str = "nothing";

/// Answers each line of input with the names of the jobs that were handled since the line before.
pub(crate) async fn serve() -> Result<()> {
    static HANDLED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let handled = || HANDLED.lock().expect("nothing panics while holding it");
    let node = Node::builder(std::env::var("DATABASE_URL")?)
        .handler(HANDLER, move |context: Context, (): ()| async move {
            handled().push(context.job_name.clone());
            Ok(())
        })
        .start()
        .await?;
    node.ready().await;
    eprintln!("node ready");

    let mut lines = BufReader::new(stdin()).lines();
    while lines.next_line().await?.is_some() {
        println!("{}", std::mem::take(&mut *handled()).join(" "));
    }
    Ok(node.shutdown().await?)
}
