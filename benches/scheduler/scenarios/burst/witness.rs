//! For jobs whose effect lies outside the database: the far end, which notes each job's name as it is reached.

use std::net::Ipv4Addr;
use std::sync::mpsc;

use anyhow::Result;
use axum::Router;
use axum::http::Uri;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::embedded::HANDLER;
use crate::lab::Process;

pub(super) enum Witness {
    Handler,
    Http { port: u16, paths: mpsc::Receiver<String>, _server: AbortOnDropHandle<std::io::Result<()>> },
    Shell(NamedTempFile),
}

impl Witness {
    pub(super) async fn http() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let (note, paths) = mpsc::channel();
        let app = Router::new()
            .fallback(move |uri: Uri| async move { drop(note.send(uri.path()[1..].to_owned())) });
        let server = tokio::spawn(axum::serve(listener, app).into_future());
        Ok(Self::Http { port, paths, _server: AbortOnDropHandle::new(server) })
    }

    pub(super) fn shell() -> Result<Self> {
        Ok(Self::Shell(NamedTempFile::new()?))
    }

    /// The kind and the command of job `n`, as SQL expressions.
    pub(super) fn kind_and_command(&self) -> String {
        match self {
            Self::Handler => format!("'handler', '{HANDLER}'"),
            Self::Http { port, .. } => format!("'http', 'http://127.0.0.1:{port}/burst-' || n"),
            Self::Shell(file) => format!("'shell', $$echo $CHIME_JOB_NAME >> '{}'$$", file.path().display()),
        }
    }

    /// The names noted since the last call.
    pub(super) async fn names(&self, node: &mut Process) -> Result<Vec<String>> {
        let text = match self {
            Self::Http { paths, .. } => return Ok(paths.try_iter().collect()),
            Self::Handler => node.prompt().await?,
            Self::Shell(file) => {
                let text = std::fs::read_to_string(file)?;
                file.as_file().set_len(0)?;
                text
            }
        };
        Ok(text.split_whitespace().map(str::to_owned).collect())
    }
}
