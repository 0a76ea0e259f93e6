//! Several hosts in one string.

use super::*;

const WHICH: &str = "inet_server_port()";

#[tokio::test]
async fn node_follows_the_writable_server() {
    let primary = PrivateServer::builder().tcp(true).setting("fsync", "off").start().await.unwrap();
    let standby = PrivateServer::builder().tcp(true).standby_of(&primary).start().await.unwrap();
    let [at_primary, at_standby] = [&primary, &standby].map(|server| server.port().to_string());
    let both = format!("{}?host=127.0.0.1,127.0.0.1&port={at_standby},{at_primary}", primary.url("postgres"));
    let wanting = |kind: &str| format!("{both}&target_session_attrs={kind}");
    for (kind, expected) in [
        ("", &at_primary),
        ("any", &at_standby),
        ("read-write", &at_primary),
        ("read-only", &at_standby),
        ("primary", &at_primary),
        ("standby", &at_standby),
        ("prefer-standby", &at_standby),
    ] {
        assert_eq!(&ask(&connect(&wanting(kind)).await.unwrap(), WHICH).await, expected, "{kind}");
    }
    assert_eq!(ask(&connect(&standby.url("postgres")).await.unwrap(), WHICH).await, at_standby);

    let target = parse(&both).unwrap();
    let pool = target.pool(1);
    primary.stop().await.unwrap();
    assert_eq!(ask(&pool.get().await.unwrap(), WHICH).await, at_standby);
    let error = expect_error(connect(&wanting("read-write")).await, "is read-only");
    assert!(error.is_transient() && error.to_string().contains("refused"), "{error}");

    primary.restart().await.unwrap();
    assert_eq!(ask(&pool.get().await.unwrap(), WHICH).await, at_primary, "the pool stayed on the standby");

    primary.crash().await.unwrap();
    standby.promote().await.unwrap();
    target.connect().await.unwrap().batch_execute("CREATE TABLE after_failover ()").await.unwrap();
}
