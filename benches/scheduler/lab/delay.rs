//! A loopback proxy that adds network delay. It uses threads, because tokio's timers tick in milliseconds.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Db;
use crate::report::Sample;

/// It listens until the benchmark ends.
pub(crate) struct DelayProxy {
    pub port: u16,
    /// What it was measured to add to a round trip.
    pub added_millis: f64,
    server_port: u16,
}

impl DelayProxy {
    /// Adds `millis` to a round trip, half in each direction.
    pub(crate) async fn start(server_port: u16, db: &Db, millis: f64) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut proxy = Self { port: listener.local_addr()?.port(), added_millis: 0.0, server_port };
        let hold_micros = Arc::new(AtomicU64::new(0));
        let hold = Arc::clone(&hold_micros);
        thread::spawn(move || {
            for client in listener.incoming() {
                if let Err(error) = client.and_then(|client| relay(client, server_port, &hold)) {
                    eprintln!("the delay proxy dropped a connection: {error}");
                }
            }
        });

        // Forwarding and oversleeping are delay too, so the hold is adjusted until the sum is right.
        let delayed = Db::connect(&db.name, proxy.url(db)).await?;
        let direct = round_trip_millis(db).await?;
        for _ in 0..4 {
            let hold = hold_micros.load(Relaxed) as f64 + (millis - proxy.added_millis) * 500.0;
            hold_micros.store(hold as u64, Relaxed);
            proxy.added_millis = round_trip_millis(&delayed).await? - direct;
        }
        Ok(proxy)
    }

    pub(crate) fn url(&self, db: &Db) -> String {
        db.url.replace(&format!(":{}/", self.server_port), &format!(":{}/", self.port))
    }
}

async fn round_trip_millis(db: &Db) -> Result<f64> {
    let mut millis = Vec::new();
    for _ in 0..100 {
        let began = Instant::now();
        db.run("").await?;
        millis.push(began.elapsed().as_secs_f64() * 1e3);
    }
    Ok(Sample::from_iter(millis).median())
}

fn relay(client: TcpStream, server_port: u16, hold_micros: &Arc<AtomicU64>) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
    forward(client.try_clone()?, server.try_clone()?, Arc::clone(hold_micros))?;
    forward(server, client, Arc::clone(hold_micros))
}

/// Reading goes on while earlier bytes are held, so pipelined messages are delayed once, as on a wire.
fn forward(mut from: TcpStream, mut to: TcpStream, hold_micros: Arc<AtomicU64>) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (send, in_flight) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let due = Instant::now() + Duration::from_micros(hold_micros.load(Relaxed));
            if send.send((due, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in in_flight {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
