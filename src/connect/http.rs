//! The HTTP client for everything that calls out, with its address guard.
//!
//! Redirects are followed here, because reqwest would take every header but `Authorization` and `Cookie` along.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use reqwest::dns::{Name, Resolve, Resolving};
use reqwest::header::{self, HeaderName};
use reqwest::{Client, Method, Request, Response, StatusCode, Url};
use tokio::sync::OnceCell;
use url::Host;

const MAX_REDIRECTS: usize = 5;
const CREDENTIAL_HEADERS: [HeaderName; 4] =
    [header::AUTHORIZATION, header::PROXY_AUTHORIZATION, header::COOKIE, header::HOST];

/// Cheap to clone, and clones share their connections. It sets no overall timeout: callers do.
/// Errors name the host, and never the rest of a URL, which may hold a token.
#[derive(Clone, Default)]
pub(crate) struct Http {
    guard: Guard,
    /// Made at the first request, since reading the system's certificates takes a while.
    client: Arc<OnceCell<Client>>,
}

impl Http {
    pub(crate) fn new(allow_link_local: bool) -> Self {
        Self { guard: Guard { allow_link_local }, client: Arc::default() }
    }

    /// Sends a request and follows its redirects. `permit` may refuse the request, and each that a redirect
    /// leads to. Credentials, and headers marked sensitive, stay behind when a redirect leaves the origin.
    pub(crate) async fn send(
        &self,
        mut request: Request,
        permit: impl Fn(&Request) -> Result<(), String>,
    ) -> Result<Response, String> {
        for _ in 0..=MAX_REDIRECTS {
            permit(&request)?;
            let again = request.try_clone();
            let response = self.send_once(request).await?;
            match again.and_then(|again| redirected(again, &response)) {
                Some(next) => request = next,
                None => return Ok(response),
            }
        }
        Err(format!("the server redirected more than {MAX_REDIRECTS} times"))
    }

    /// For libraries that make their own requests, to endpoints that the operator set. It follows no redirect.
    pub(crate) async fn client(&self) -> Result<&Client, String> {
        self.client.get_or_try_init(|| build_client(self.guard)).await
    }

    /// Sends a request, and returns a redirect like any other response.
    pub(crate) async fn send_once(&self, request: Request) -> Result<Response, String> {
        self.guard.check_url(request.url())?;
        let client = self.client().await?;
        let url = request.url();
        let peer = format!("{}:{}", url.host_str().unwrap_or(""), url.port_or_known_default().unwrap_or(0));
        client.execute(request).await.map_err(|error| {
            let what = if error.is_connect() { "cannot connect to" } else { "no answer from" };
            format!("{what} {peer}: {}", root_cause(error))
        })
    }
}

/// Hands the body to `sink` as it arrives, `limit` bytes at most. Returns whether that was all of it.
pub(crate) async fn read_body(
    mut response: Response,
    mut limit: usize,
    mut sink: impl FnMut(&[u8]),
) -> Result<bool, String> {
    let broken = |error| format!("the response broke off: {}", root_cause(error));
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        sink(&chunk[..chunk.len().min(limit)]);
        match limit.checked_sub(chunk.len()) {
            Some(left) => limit = left,
            None => return Ok(false),
        }
    }
    Ok(true)
}

/// Whether what was meant for `from` may go to `to`: the same origin, or its upgrade to TLS.
pub(crate) fn same_party(from: &Url, to: &Url) -> bool {
    let upgraded = to.scheme() == "https" && from.port().is_none() && to.port().is_none();
    from.origin() == to.origin() || upgraded && from.host() == to.host()
}

async fn build_client(guard: Guard) -> Result<Client, String> {
    let found = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await;
    // Our own store, because reqwest's refuses to start without certificates, even for plain HTTP.
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(found.map_err(|error| error.to_string())?.certs);
    let tls = rustls::ClientConfig::builder_with_provider(Arc::new(super::tls::provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?;
    Client::builder()
        .tls_backend_preconfigured(tls.with_root_certificates(roots).with_no_client_auth())
        .user_agent(concat!("pgchime/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .dns_resolver(guard)
        .connect_timeout(Duration::from_secs(30))
        // Below the 5 seconds after which many servers hang up, so that no request races with that.
        .pool_idle_timeout(Duration::from_secs(4))
        .build()
        .map_err(|error| format!("cannot set up the HTTP client: {}", root_cause(error)))
}

pub(crate) fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

/// The request that `response` asks for in place of `request`, if it is a redirect.
fn redirected(mut request: Request, response: &Response) -> Option<Request> {
    let location = response.headers().get(header::LOCATION)?;
    let next = request.url().join(std::str::from_utf8(location.as_bytes()).ok()?).ok()?;
    let same_path = next.path().trim_end_matches('/') == request.url().path().trim_end_matches('/');
    // A browser would turn a moved POST into a GET, which succeeds without doing the work.
    let repeat = match response.status() {
        StatusCode::MOVED_PERMANENTLY | StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => {
            true
        }
        StatusCode::FOUND => same_path,
        StatusCode::SEE_OTHER => false,
        _ => return None,
    };
    if !repeat && request.method() != Method::HEAD {
        *request.method_mut() = Method::GET;
        *request.body_mut() = None;
        request.headers_mut().remove(header::CONTENT_TYPE);
        request.headers_mut().remove(header::CONTENT_LENGTH);
    }
    if !same_party(request.url(), &next) {
        let headers = request.headers().iter();
        let public =
            headers.filter(|(name, value)| !value.is_sensitive() && !CREDENTIAL_HEADERS.contains(name));
        *request.headers_mut() = public.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
    *request.url_mut() = next;
    Some(request)
}

/// Keeps requests from the addresses at which clouds hand out their machines' credentials.
#[derive(Clone, Copy, Default)]
struct Guard {
    allow_link_local: bool,
}

impl Guard {
    fn check_url(self, url: &Url) -> Result<(), String> {
        match (url.scheme(), url.host()) {
            ("http" | "https", Some(Host::Ipv4(address))) => self.check(address.into()),
            ("http" | "https", Some(Host::Ipv6(address))) => self.check(address.into()),
            ("http" | "https", Some(Host::Domain(_))) => Ok(()),
            (scheme, _) => Err(format!("the scheme \"{scheme}\" is refused. Use https:// or http://.")),
        }
    }

    fn check(self, address: IpAddr) -> Result<(), String> {
        if self.allow_link_local || !is_link_local(address) {
            return Ok(());
        }
        Err(format!(
            "{address} is a link-local or cloud metadata address, which is refused. \
             To allow those, start the node with --allow-link-local."
        ))
    }

    /// One refused address refuses the name: which of them a connection would use is open.
    fn screen(self, addresses: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, String> {
        addresses.iter().try_for_each(|address| self.check(address.ip()))?;
        Ok(addresses)
    }
}

/// The connection is made to the very addresses that were checked, so a name cannot change in between.
impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = *self;
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            Ok(Box::new(guard.screen(found)?.into_iter()) as _)
        })
    }
}

fn is_link_local(address: IpAddr) -> bool {
    const METADATA_V4: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 200);
    const METADATA_V6: [Ipv6Addr; 2] = [
        Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254),
        Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254),
    ];
    match address {
        IpAddr::V4(address) => address.is_link_local() || address == METADATA_V4,
        IpAddr::V6(address) => {
            let nat64 = address.segments().starts_with(&[0x64, 0xff9b]);
            let inner = address.to_ipv4().or(nat64.then(|| Ipv4Addr::from_bits(address.to_bits() as u32)));
            address.is_unicast_link_local()
                || METADATA_V6.contains(&address)
                || inner.is_some_and(|inner| is_link_local(inner.into()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        Url::parse(text).unwrap()
    }

    #[test]
    fn link_local_addresses_are_refused_in_every_spelling() {
        let refused = "169.254.169.254 2852039166 0xa9fea9fe 0251.0376.1.1 169.254.1 [fe80::1] [::ffff:169.254.0.1] \
                       [64:ff9b::a9fe:1] [fd00:ec2::254] 100.100.100.200 user@169.254.0.1:80";
        for host in refused.split_whitespace() {
            let url = url(&format!("http://{host}/"));
            assert!(Guard::default().check_url(&url).unwrap_err().contains("link-local"), "{host}");
            assert_eq!(Guard { allow_link_local: true }.check_url(&url), Ok(()));
        }
        for host in ["127.0.0.1", "10.0.0.1", "[::1]", "example.com", "169.255.0.1"] {
            assert_eq!(Guard::default().check_url(&url(&format!("https://{host}/"))), Ok(()));
        }
        assert!(Guard::default().check_url(&url("file:///tmp/x")).is_err());
    }

    #[test]
    fn a_name_with_one_link_local_address_is_refused() {
        let addresses = ["10.0.0.1:0", "169.254.0.1:0"].map(|text| text.parse().unwrap());
        assert!(Guard::default().screen(addresses[..1].to_vec()).is_ok());
        assert!(Guard::default().screen(addresses.to_vec()).is_err());
    }

    #[test]
    fn only_the_origin_and_its_upgrade_count_as_the_same_party() {
        for (from, to, same) in [
            ("http://a/x", "http://a:80/y", true),
            ("http://a/x", "https://a/x", true),
            ("https://a/x", "http://a/x", false),
            ("http://a:81/x", "http://a:82/x", false),
            ("https://a/x", "https://b.a/x", false),
        ] {
            assert_eq!(same_party(&url(from), &url(to)), same, "{from} {to}");
        }
    }
}
