use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::eventually;

/// A mail server on loopback that keeps what it is sent. It refuses recipients at `refused.example`.
pub(crate) struct SmtpServer {
    pub url: String,
    mails: Arc<Mutex<Vec<ReceivedMail>>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ReceivedMail {
    /// The envelope's recipients.
    pub to: Vec<String>,
    /// Headers and body as they were sent, with `\n` for line ends.
    pub text: String,
}

impl SmtpServer {
    pub(crate) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("smtp://{}", listener.local_addr().unwrap());
        let mails = Arc::<Mutex<Vec<_>>>::default();
        let kept = Arc::clone(&mails);
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(converse(stream, Arc::clone(&kept)));
            }
        });
        Self { url, mails, _task: AbortOnDropHandle::new(task) }
    }

    /// The flags that point a node here.
    pub(crate) fn flags(&self) -> [&str; 4] {
        ["--smtp-url", &self.url, "--mail-from", "pgchime@example.com"]
    }

    pub(crate) fn mails(&self) -> Vec<ReceivedMail> {
        self.mails.lock().unwrap().clone()
    }

    /// Waits until at least `count` mails have come, and returns all.
    pub(crate) async fn received(&self, count: usize) -> Vec<ReceivedMail> {
        eventually("mail", async || Some(self.mails()).filter(|mails| mails.len() >= count)).await
    }
}

async fn converse(stream: TcpStream, mails: Arc<Mutex<Vec<ReceivedMail>>>) -> Option<()> {
    let (reader, mut writer) = stream.into_split();
    let mut lines = BufReader::new(reader).lines();
    let mut mail = ReceivedMail::default();
    let mut reply = "220 ready";
    loop {
        writer.write_all(format!("{reply}\r\n").as_bytes()).await.ok()?;
        let line = lines.next_line().await.ok()??;
        reply = match line.get(..4)? {
            "EHLO" => "250-hello\r\n250-8BITMIME\r\n250 AUTH PLAIN",
            "AUTH" => "235 welcome",
            "RCPT" if line.contains("@refused.example") => "550 no such user",
            "RCPT" => {
                mail.to.push(line.split(['<', '>']).nth(1)?.into());
                "250 ok"
            }
            "DATA" => {
                writer.write_all(b"354 go on\r\n").await.ok()?;
                while let Some(line) = Some(lines.next_line().await.ok()??).filter(|line| line != ".") {
                    mail.text += line.strip_prefix('.').unwrap_or(&line);
                    mail.text.push('\n');
                }
                mails.lock().unwrap().push(std::mem::take(&mut mail));
                "250 queued"
            }
            "QUIT" => "221 bye",
            _ => "250 ok",
        };
    }
}
