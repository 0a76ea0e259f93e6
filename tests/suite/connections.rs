//! Connection strings, against real servers.

mod hosts;
mod logins;
mod strings;
mod tls;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use pgchime::connect::{ConnectError, Environment, PrivateServer, Target};
use tokio::sync::OnceCell;
use tokio_postgres::Client;

const PASSWORD: &str = "hunter2";

const ROLES: &str = "
    CREATE ROLE app LOGIN PASSWORD 'hunter2';
    CREATE ROLE awkward LOGIN PASSWORD 'a@b:c#d?e f\\%';
    CREATE ROLE only_tls LOGIN PASSWORD 'hunter2';
    CREATE ROLE only_plain LOGIN PASSWORD 'hunter2';
    CREATE ROLE crowded LOGIN PASSWORD 'hunter2' CONNECTION LIMIT 0;
    CREATE ROLE certified LOGIN";

const HBA: &str = "
    local     all all              scram-sha-256
    hostssl   all certified  all   cert
    hostnossl all certified  all   reject
    hostnossl all only_tls   all   reject
    hostssl   all only_plain all   reject
    host      all all        all   scram-sha-256
";

/// `client` and `old` are version 1 certificates, where the installed OpenSSL still makes those.
const MAKE_CERTIFICATES: &str = r#"
    key='-nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1'
    root() { openssl req -x509 $key -subj "/CN=$2" -keyout $1.key -out $1.crt; }
    leaf() {
        openssl req $key -subj "/CN=$2" -keyout $1.key |
            openssl x509 -req -sha256 -CA ca.crt -CAkey ca.key -CAcreateserial -out $1.crt $3
    }
    root ca authority
    root impostor authority
    root selfsigned localhost
    echo subjectAltName=DNS:localhost > names
    leaf server elsewhere '-extfile names'
    leaf client certified
    leaf old localhost
"#;

/// A server with TLS and SCRAM, whose certificate names `localhost`. The certificates are in its data folder.
async fn secure_server() -> &'static PrivateServer {
    static SERVER: OnceCell<PrivateServer> = OnceCell::const_new();
    SERVER.get_or_init(start_secure_server).await
}

async fn start_secure_server() -> PrivateServer {
    let server = PrivateServer::builder().tcp(true).setting("fsync", "off").start().await.unwrap();
    let data = server.data_dir();
    let made = Command::new("sh").args(["-ec", MAKE_CERTIFICATES]).current_dir(data).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    for file in data.read_dir().unwrap() {
        chown(file.unwrap().path(), Some(data.metadata().unwrap().uid()), None).unwrap();
    }
    fs::write(data.join("pg_hba.conf"), HBA).unwrap();
    connect(&server.url("postgres")).await.unwrap().batch_execute(ROLES).await.unwrap();
    reconfigure(&server, "ssl = on\nssl_ca_file = 'ca.crt'").await;
    server
}

async fn reconfigure(server: &PrivateServer, settings: &str) {
    fs::write(server.data_dir().join("postgresql.auto.conf"), settings).unwrap();
    server.restart().await.unwrap();
}

/// `key=value` pairs that reach the server by name, with `{dir}` in `more` standing for its data folder.
fn pairs(server: &PrivateServer, more: &str) -> String {
    let more = more.replace("{dir}", server.data_dir().to_str().unwrap());
    format!("host=localhost port={} dbname=postgres user=app password={PASSWORD} {more}", server.port())
}

/// These variables alone, with a home that holds nothing unless they name one.
fn environment(variables: &[(&str, &str)]) -> Environment {
    [("HOME", "/nonexistent")].iter().chain(variables).copied().collect()
}

fn parse(text: &str) -> Result<Target, ConnectError> {
    Target::parse_in(text, &environment(&[]))
}

async fn connect(text: &str) -> Result<Client, ConnectError> {
    parse(text)?.connect().await
}

async fn ask(client: &Client, expression: &str) -> String {
    client.query_one(&format!("SELECT ({expression})::text"), &[]).await.unwrap().get(0)
}

fn write_private(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

#[track_caller]
fn expect_error<T>(outcome: Result<T, ConnectError>, wanted: &str) -> ConnectError {
    let Err(error) = outcome else { panic!("succeeded, where {wanted:?} was expected") };
    let line = error.to_string();
    assert!(line.contains(wanted), "{wanted:?} is not in: {line}");
    assert!(!line.contains('\n') && !format!("{error:?}").contains(PASSWORD), "{line}");
    error
}
