//! `sslmode`, roots and client certificates.

use super::*;

async fn is_encrypted(server: &PrivateServer, more: &str) -> Result<bool, ConnectError> {
    let client = connect(&pairs(server, more)).await?;
    Ok(ask(&client, "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()").await == "true")
}

#[tokio::test]
async fn every_sslmode_means_what_it_does_in_libpq() {
    let server = secure_server().await;
    let socket = format!("host={} sslmode=verify-full", server.socket_dir().display());
    for (more, encrypted) in [
        ("", true),
        ("sslmode=disable", false),
        ("sslmode=allow", false),
        ("sslmode=allow user=only_tls", true),
        ("sslmode=prefer user=only_plain", false),
        ("sslmode=require channel_binding=require", true),
        ("sslmode=verify-ca sslrootcert={dir}/ca.crt host=127.0.0.1", true),
        ("sslmode=verify-full sslrootcert={dir}/ca.crt", true),
        ("sslmode=verify-full sslrootcert={dir}/ca.crt hostaddr=127.0.0.1", true),
        (&socket, false),
    ] {
        let outcome = is_encrypted(server, more).await.unwrap_or_else(|error| panic!("{more}: {error}"));
        assert_eq!(outcome, encrypted, "{more}");
    }
}

#[tokio::test]
async fn untrusted_server_is_refused_for_good() {
    let server = secure_server().await;
    for (more, wanted) in [
        ("sslmode=verify-ca sslrootcert={dir}/impostor.crt", "set sslrootcert"),
        ("sslmode=require sslrootcert={dir}/impostor.crt", "set sslrootcert"),
        ("sslmode=verify-full", "set sslrootcert"),
        ("sslrootcert=system", "set sslrootcert"),
        (
            "sslmode=verify-full sslrootcert={dir}/ca.crt host=127.0.0.1",
            "connect by a name in the certificate",
        ),
        (
            "sslmode=verify-full sslrootcert={dir}/ca.crt host=elsewhere hostaddr=127.0.0.1",
            "connect by a name",
        ),
        ("sslmode=verify-ca sslrootcert={dir}/absent.crt", "cannot read sslrootcert"),
        ("sslmode=verify-ca sslrootcert={dir}/PG_VERSION", "holds no certificate"),
        ("sslmode=disable user=only_tls", "pg_hba.conf"),
        ("sslmode=disable channel_binding=require", "needs TLS"),
    ] {
        assert!(!expect_error(is_encrypted(server, more).await, wanted).is_transient(), "{more}");
    }
}

#[tokio::test]
async fn certificates_made_as_in_the_postgresql_manual_are_verified() {
    let server = &start_secure_server().await;
    for (name, root, version) in [("selfsigned", "selfsigned", 3), ("old", "ca", 3), ("old", "ca", 2)] {
        let files = format!("ssl_cert_file = '{name}.crt'\nssl_key_file = '{name}.key'");
        reconfigure(server, &format!("ssl = on\n{files}\nssl_max_protocol_version = 'TLSv1.{version}'"))
            .await;
        let verified = format!("sslmode=verify-full sslrootcert={{dir}}/{root}.crt");
        assert!(is_encrypted(server, "sslmode=require").await.unwrap());
        assert!(is_encrypted(server, &verified).await.unwrap());
        expect_error(is_encrypted(server, &format!("{verified} host=127.0.0.1")).await, "connect by a name");
        let impostor = "sslmode=verify-ca sslrootcert={dir}/impostor.crt";
        expect_error(is_encrypted(server, impostor).await, "set sslrootcert");
    }
    reconfigure(server, "ssl = off").await;
    assert!(!is_encrypted(server, "sslmode=prefer").await.unwrap());
    expect_error(is_encrypted(server, "sslmode=require").await, "does not offer TLS");
}

#[tokio::test]
async fn client_certificate_logs_in_only_the_node_itself() {
    let server = secure_server().await;
    let [certificate, key] = ["client.crt", "client.key"].map(|name| server.data_dir().join(name));
    let environment =
        environment(&[("PGSSLCERT", certificate.to_str().unwrap()), ("PGSSLKEY", key.to_str().unwrap())]);
    let text = pairs(server, "user=certified");
    let node = Target::parse_in(&text, &environment).unwrap();
    assert_eq!(ask(&node.connect().await.unwrap(), "current_user").await, "certified");

    expect_error(node.as_role("certified").connect().await, "requires a valid client certificate");
    let isolated = Target::parse_isolated_in(&text, &environment).unwrap();
    expect_error(isolated.connect().await, "requires a valid client certificate");
}

#[tokio::test]
async fn replaced_root_file_is_read_again() {
    let server = secure_server().await;
    let root = tempfile::NamedTempFile::new().unwrap();
    let target =
        parse(&pairs(server, &format!("sslmode=verify-ca sslrootcert={}", root.path().display()))).unwrap();
    fs::copy(server.data_dir().join("impostor.crt"), &root).unwrap();
    expect_error(target.connect().await, "set sslrootcert");
    fs::copy(server.data_dir().join("ca.crt"), &root).unwrap();
    target.connect().await.unwrap();
}
