//! Checks a server's certificate as far as `sslmode` asks.
//!
//! rustls knows the web's rules. libpq also takes what the `openssl` recipes in PostgreSQL's manual make: a
//! self-signed certificate that is its own root, a version 1 certificate, and a host named only in the
//! subject. Those are accepted here too, but only under roots from the user's own file.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::oid::db::rfc5280::{ID_CE_NAME_CONSTRAINTS, ID_CE_SUBJECT_ALT_NAME};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::BasicConstraints;
use x509_cert::{Certificate, Version};

/// Whom a server's certificate must come from.
pub(super) enum Trust {
    /// Encrypt, without checking who the server is.
    Anyone,
    Public(Vec<CertificateDer<'static>>),
    Own(Vec<CertificateDer<'static>>),
}

#[derive(Debug)]
pub(super) struct Verifier {
    roots: Option<RootCertStore>,
    own_roots: Vec<Certificate>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(trust: Trust, check_name: bool, provider: &CryptoProvider) -> Self {
        let own_roots = match &trust {
            Trust::Own(roots) => roots.iter().filter_map(|root| parse(root)).collect(),
            Trust::Anyone | Trust::Public(_) => Vec::new(),
        };
        let roots = match trust {
            Trust::Anyone => None,
            Trust::Public(roots) | Trust::Own(roots) => {
                let mut store = RootCertStore::empty();
                store.add_parsable_certificates(roots);
                Some(store)
            }
        };
        Self { roots, own_roots, check_name, algorithms: provider.signature_verification_algorithms }
    }

    /// The certificate, if libpq's laxer rules may apply. They know nothing of name constraints.
    fn under_own_roots(
        &self,
        certificate: &[u8],
        intermediates: &[CertificateDer<'_>],
    ) -> Option<Certificate> {
        let intermediates: Vec<_> = intermediates.iter().map(|der| parse(der)).collect::<Option<_>>()?;
        let mut issuers = self.own_roots.iter().chain(&intermediates);
        let applies =
            !self.own_roots.is_empty() && !issuers.any(|issuer| has(issuer, ID_CE_NAME_CONSTRAINTS));
        parse(certificate).filter(|_| applies)
    }

    fn was_issued_by_own_root(&self, leaf: &Certificate, now: UnixTime) -> bool {
        let (Ok(body), Some(signature)) = (leaf.tbs_certificate.to_der(), leaf.signature.as_bytes()) else {
            return false;
        };
        self.own_roots.iter().any(|root| {
            root.tbs_certificate.subject == leaf.tbs_certificate.issuer
                && is_authority(root)
                && check_dates(root, now).is_ok()
                && is_signed_by(root, self.algorithms.all, &body, signature)
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let own = self.under_own_roots(certificate, intermediates);
        match &own {
            Some(leaf) if self.own_roots.contains(leaf) => check_dates(leaf, now)?,
            Some(leaf) if is_version_1(leaf) && self.was_issued_by_own_root(leaf, now) => {
                check_dates(leaf, now)?
            }
            Some(leaf) if is_version_1(leaf) => return Err(CertificateError::UnknownIssuer.into()),
            _ => {
                let parsed = ParsedCertificate::try_from(certificate)?;
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    roots,
                    intermediates,
                    now,
                    self.algorithms.all,
                )?;
            }
        }
        match &own {
            _ if !self.check_name => {}
            Some(leaf) if !has(leaf, ID_CE_SUBJECT_ALT_NAME) => check_common_name(leaf, &name.to_str())?,
            _ => verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(leaf) = parse(certificate).filter(is_version_1) else {
            return verify_tls12_signature(message, certificate, signed, &self.algorithms);
        };
        match self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme) {
            Some((_, algorithms)) if is_signed_by(&leaf, algorithms, message, signed.signature()) => {
                Ok(HandshakeSignatureValid::assertion())
            }
            _ => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(leaf) = parse(certificate).filter(is_version_1) else {
            return verify_tls13_signature(message, certificate, signed, &self.algorithms);
        };
        let key = leaf
            .tbs_certificate
            .subject_public_key_info
            .to_der()
            .map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(der: &[u8]) -> Option<Certificate> {
    Certificate::from_der(der).ok()
}

fn is_version_1(certificate: &Certificate) -> bool {
    certificate.tbs_certificate.version == Version::V1
}

fn has(certificate: &Certificate, extension: ObjectIdentifier) -> bool {
    certificate.tbs_certificate.extensions.iter().flatten().any(|present| present.extn_id == extension)
}

fn is_authority(root: &Certificate) -> bool {
    is_version_1(root)
        || matches!(root.tbs_certificate.get(), Ok(Some((_, BasicConstraints { ca: true, .. }))))
}

fn is_signed_by(
    signer: &Certificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes();
    algorithms.iter().any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// A leading `*` stands for one label.
fn check_common_name(leaf: &Certificate, host: &str) -> Result<(), CertificateError> {
    let mut attributes = leaf.tbs_certificate.subject.0.iter().flat_map(|set| set.0.iter());
    let name = attributes.find(|attribute| attribute.oid == COMMON_NAME).map(|name| name.value.value());
    let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
    let mut accepted = std::iter::once(host).chain(wildcard.as_deref());
    let matches =
        name.is_some_and(|name| accepted.any(|accepted| name.eq_ignore_ascii_case(accepted.as_bytes())));
    if matches { Ok(()) } else { Err(CertificateError::NotValidForName) }
}
