//! Who gets in: requests to our own name, from our own pages, with a token.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use url::Url;

use super::problem::Problem;
use super::{Access, App};
use crate::store::Error;

const SESSION_SECONDS: i64 = 30 * 86_400;

/// The names and the address under which the dashboard is served.
pub(super) struct Site {
    hosts: Vec<String>,
    public_url: Option<Url>,
}

impl Site {
    pub(super) fn new(public_url: Option<&str>, allowed_hosts: &[String]) -> Result<Self, Error> {
        let parse_url = |text: &str| {
            let plain = |url: &Url| !url.path().contains([':', '*']) && !url.path().contains("//");
            Url::parse(text)
                .ok()
                .filter(|url| matches!(url.scheme(), "http" | "https") && plain(url))
                .ok_or_else(|| {
                    Error::Refused(format!(
                        "the public URL {text:?} is not valid. Write it as in https://ops.example.com/cron/."
                    ))
                })
        };
        let public_url = public_url.map(parse_url).transpose()?;
        let machine = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
        let mut hosts = vec!["localhost".into(), machine];
        hosts.extend(public_url.as_ref().and_then(Url::host_str).map(str::to_owned));
        for host in allowed_hosts {
            hosts.push(host_name(host).filter(|name| !name.contains('*')).ok_or_else(|| {
                Error::Refused(format!("{host:?} is not a host name. Write it as in cron.example.com."))
            })?);
        }
        Ok(Self { hosts, public_url })
    }

    pub(super) fn prefix(&self) -> Option<&str> {
        Some(self.public_url.as_ref()?.path().trim_end_matches('/')).filter(|prefix| !prefix.is_empty())
    }

    /// An attacker's page reaches us under a name that the attacker controls, never under an address.
    fn is_named(&self, authority: &str) -> bool {
        host_name(authority).is_some_and(|name| {
            self.hosts.contains(&name) || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        })
    }

    /// Browsers say where a request comes from. Other clients say nothing, and carry no cookie unasked.
    fn is_source_of(&self, request: &Request, authority: &str) -> bool {
        let said = |name| text(request.headers(), name);
        let own = |origin: &str| {
            origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(authority))
                || self.public_url.as_ref().is_some_and(|url| url.origin().ascii_serialization() == origin)
        };
        match said("sec-fetch-site") {
            Some("same-origin" | "none") => true,
            // A link to the dashboard, from a chat message say, only opens the page.
            Some(_) => {
                request.method() == Method::GET
                    && request.uri().path() == "/"
                    && said("sec-fetch-dest") == Some("document")
            }
            None => said("origin").is_none_or(own),
        }
    }
}

fn host_name(authority: &str) -> Option<String> {
    let authority = authority.parse::<Authority>().ok().filter(|parsed| !parsed.as_str().contains('@'))?;
    Some(authority.host().trim_end_matches('.').to_lowercase())
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

pub(super) async fn require_own_site(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let authority = text(request.headers(), "host").or(request.uri().authority().map(Authority::as_str));
    let authority = authority.unwrap_or_default();
    if !app.site.is_named(authority) {
        return Err(Problem::new(
            StatusCode::FORBIDDEN,
            format!("the host {authority:?} is not this server's"),
        )
        .hint("If it should be, give it in --public-url or --allowed-host."));
    } else if !app.site.is_source_of(&request, authority) {
        return Err(Problem::new(StatusCode::FORBIDDEN, "a request from another site's page is refused")
            .hint("Behind a proxy, give the dashboard's address in --public-url."));
    }
    Ok(next.run(request).await)
}

pub(super) async fn require_token(
    State(app): State<Arc<App>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let access = access(&app, request.headers()).ok_or_else(|| {
        Problem::new(StatusCode::UNAUTHORIZED, "the token is missing or wrong")
            .hint("Send the node's PGCHIME_TOKEN in the header \"Authorization: Bearer TOKEN\".")
    })?;
    request.extensions_mut().insert(access);
    Ok(next.run(request).await)
}

pub(super) fn access(app: &App, headers: &HeaderMap) -> Option<Access> {
    // Another scheme is a proxy's own sign-in.
    let credentials = text(headers, "authorization").and_then(|value| value.split_once(' '));
    if let Some((_, token)) = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        return app.tokens.check(token);
    }
    let name = cookie_name(headers);
    let cookies = headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
    cookies
        .flat_map(|line| line.split(';'))
        .filter_map(|cookie| cookie.trim().split_once('=').filter(|(given, _)| *given == name))
        .find_map(|(_, session)| app.tokens.check_session(session, chrono::Utc::now().timestamp()))
}

/// Cookies ignore ports, so two dashboards on one machine would otherwise sign each other out.
fn cookie_name(headers: &HeaderMap) -> String {
    let port = text(headers, "host").and_then(|host| host.parse::<Authority>().ok()?.port_u16());
    format!("pgchime{}", port.map(|port| format!("_{port}")).unwrap_or_default())
}

/// The `Set-Cookie` value that signs in, or with no access out. Without a `Path`, the browser confines it
/// to whatever prefix the page is under.
pub(super) fn cookie(app: &App, headers: &HeaderMap, access: Option<Access>) -> String {
    let until = chrono::Utc::now().timestamp() + SESSION_SECONDS;
    let (session, age) =
        access.map_or((String::new(), 0), |access| (app.tokens.session(access, until), SESSION_SECONDS));
    let over_tls = text(headers, "x-forwarded-proto") == Some("https")
        || text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"))
        || app
            .site
            .public_url
            .as_ref()
            .is_some_and(|url| url.scheme() == "https" && url.host_str() == text(headers, "host"));
    let secure = if over_tls { "; Secure" } else { "" };
    format!("{}={session}; Max-Age={age}; HttpOnly; SameSite=Lax{secure}", cookie_name(headers))
}

pub(super) async fn harden(mut response: Response) -> Response {
    const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                          form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
    let unauthorized = response.status() == StatusCode::UNAUTHORIZED;
    let challenge = unauthorized.then_some(("www-authenticate", "Bearer"));
    let always = [
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("cache-control", "no-store"),
    ];
    for (name, value) in always.into_iter().chain(challenge) {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
