//! libpq's TLS settings, as a rustls configuration that is built on first use.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::Mutex;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::parameters::Parameters;
use super::verifier::{Trust, Verifier};

/// Makes ring the process's rustls provider, unless it has one. Call it before building an HTTP client.
pub fn install_crypto() {
    // An error means that there is a provider already.
    let _ = provider().install_default();
}

#[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
pub(super) fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: &[(&str, Mode)] = &[
    ("disable", Mode::Disable),
    ("allow", Mode::Allow),
    ("prefer", Mode::Prefer),
    ("require", Mode::Require),
    ("verify-ca", Mode::VerifyCa),
    ("verify-full", Mode::VerifyFull),
];

#[derive(Clone)]
enum Roots {
    Unchecked,
    System,
    File(PathBuf),
}

#[derive(Clone)]
struct Settings {
    mode: Mode,
    roots: Roots,
    /// The client's certificate and key.
    identity: Option<(PathBuf, PathBuf)>,
    sni: bool,
    only_tls13: bool,
}

pub(super) struct Tls {
    settings: Settings,
    connector: Mutex<Option<MakeRustlsConnect>>,
    anonymous: OnceLock<Arc<Tls>>,
}

impl Tls {
    pub(super) fn new(parameters: &Parameters<'_>) -> Result<Self, String> {
        let (mode, roots) = read_trust(parameters)?;
        let default_certificate =
            || parameters.default_credential(".postgresql/postgresql.crt").filter(|path| path.exists());
        let identity = parameters.path("sslcert").or_else(default_certificate).map(|certificate| {
            let default_key =
                || parameters.default_credential(".postgresql/postgresql.key").filter(|path| path.exists());
            let key = parameters.path("sslkey").or_else(default_key).unwrap_or_else(|| certificate.clone());
            (certificate, key)
        });
        let sni = parameters.number("sslsni", 1u8)? != 0;
        let versions = [("TLSv1", false), ("TLSv1.1", false), ("TLSv1.2", false), ("TLSv1.3", true)];
        let only_tls13 = parameters.choice("ssl_min_protocol_version", &versions)?.unwrap_or(false);
        Ok(Self::unbuilt(Settings { mode, roots, identity, sni, only_tls13 }))
    }

    fn unbuilt(settings: Settings) -> Self {
        Self { settings, connector: Mutex::default(), anonymous: OnceLock::new() }
    }

    pub(super) fn without_identity(self: &Arc<Self>) -> Arc<Self> {
        if self.settings.identity.is_none() {
            return self.clone();
        }
        let anonymous = || Arc::new(Self::unbuilt(Settings { identity: None, ..self.settings.clone() }));
        self.anonymous.get_or_init(anonymous).clone()
    }

    /// How to try first over TCP, and how next if the server turns that way down.
    pub(super) fn attempts(&self) -> (SslMode, Option<SslMode>) {
        match self.settings.mode {
            Mode::Disable => (SslMode::Disable, None),
            Mode::Allow => (SslMode::Disable, Some(SslMode::Require)),
            Mode::Prefer => (SslMode::Prefer, Some(SslMode::Disable)),
            Mode::Require | Mode::VerifyCa | Mode::VerifyFull => (SslMode::Require, None),
        }
    }

    pub(super) async fn connector(&self, mode: SslMode) -> Result<MakeRustlsConnect, String> {
        if mode == SslMode::Disable {
            return Ok(UNUSED.clone());
        }
        let mut cached = self.connector.lock().await;
        if let Some(connector) = &*cached {
            return Ok(connector.clone());
        }
        let settings = self.settings.clone();
        let config =
            tokio::task::spawn_blocking(move || settings.build()).await.map_err(|e| e.to_string())??;
        Ok(cached.insert(MakeRustlsConnect::new(config)).clone())
    }

    /// Has the next connection read the files again, so that renewed certificates need no restart.
    pub(super) async fn forget(&self) {
        self.connector.lock().await.take();
    }
}

/// Gives a connection without TLS the same type as one with it. It trusts nobody.
static UNUSED: LazyLock<MakeRustlsConnect> = LazyLock::new(|| {
    let builder = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions");
    MakeRustlsConnect::new(builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth())
});

fn read_trust(parameters: &Parameters<'_>) -> Result<(Mode, Roots), String> {
    let mode = parameters.choice("sslmode", MODES)?;
    if parameters.text("sslrootcert").is_some_and(|roots| roots.eq_ignore_ascii_case("system")) {
        return match mode {
            None | Some(Mode::VerifyFull) => Ok((Mode::VerifyFull, Roots::System)),
            Some(_) => Err("sslrootcert=system needs sslmode=verify-full, \
                            because anyone can get a certificate from a public authority"
                .into()),
        };
    }
    let mode = mode.unwrap_or(Mode::Prefer);
    let default_file = || parameters.environment.in_home(".postgresql/root.crt").filter(|path| path.exists());
    match (parameters.path("sslrootcert").or_else(default_file), mode) {
        (Some(file), _) => Ok((mode, Roots::File(file))),
        (None, Mode::VerifyFull) => Ok((mode, Roots::System)),
        (None, Mode::VerifyCa) => {
            Err("sslmode=verify-ca needs the authority's certificate; add sslrootcert=FILE".into())
        }
        (None, _) => Ok((mode, Roots::Unchecked)),
    }
}

impl Settings {
    fn build(&self) -> Result<ClientConfig, String> {
        let provider = Arc::new(provider());
        let trust = match &self.roots {
            Roots::Unchecked => Trust::Anyone,
            Roots::System => Trust::Public(rustls_native_certs::load_native_certs().certs),
            Roots::File(path) => Trust::Own(read_certificates("sslrootcert", path)?),
        };
        let verifier = Verifier::new(trust, self.mode == Mode::VerifyFull, &provider);
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(if self.only_tls13 { ONLY_TLS13 } else { rustls::DEFAULT_VERSIONS })
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let chain = read_certificates("sslcert", certificate)?;
                let unusable = |cause: &dyn std::error::Error| {
                    format!("cannot use sslkey {}: {cause}; it must be an unencrypted PEM key", key.display())
                };
                let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(&error))?;
                let key = provider.key_provider.load_private_key(key).map_err(|error| unusable(&error))?;
                // `with_client_auth_cert` would refuse the version 1 certificates that OpenSSL makes.
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(
                    chain, key,
                ))))
            }
        };
        config.enable_sni = self.sni;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        config.resumption = Resumption::disabled();
        Ok(config)
    }
}

static ONLY_TLS13: &[&rustls::SupportedProtocolVersion] = &[&TLS13];

fn read_certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let shown = path.display();
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        Ok(_) => Err(format!("{key} {shown} holds no certificate; it must be a PEM file")),
        Err(error) => Err(format!("cannot read {key} {shown}: {error}; check the path")),
    }
}
