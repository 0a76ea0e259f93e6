//! The page, signing in and out, and the files that the page loads. Every link is relative, so that all of it
//! works under any prefix.

use std::sync::Arc;

use axum::extract::{OriginalUri, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Form, Router};
use serde::Deserialize;

use super::{Access, App, guard};

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new().route("/", get(page).post(sign_in)).route("/signout", post(sign_out))
}

#[derive(Deserialize)]
struct SignIn {
    token: Option<String>,
}

async fn page(
    State(app): State<Arc<App>>,
    OriginalUri(uri): OriginalUri,
    Query(link): Query<SignIn>,
    headers: HeaderMap,
) -> Response {
    if let Some((_, last)) = uri.path().rsplit_once('/').filter(|(_, last)| !last.is_empty()) {
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        return Redirect::to(&format!("./{last}/{query}")).into_response();
    } else if link.token.is_some() {
        return sign_in(State(app), headers, Form(link)).await;
    }
    match guard::access(&app, &headers) {
        // Each visit renews the session, so a screen on a wall stays signed in.
        Some(access) => {
            let renewed = [(header::SET_COOKIE, guard::cookie(&app, &headers, Some(access)))];
            (renewed, Html(include_str!("assets/index.html"))).into_response()
        }
        None => sign_in_form(""),
    }
}

async fn sign_in(State(app): State<Arc<App>>, headers: HeaderMap, Form(form): Form<SignIn>) -> Response {
    match form.token.and_then(|token| app.tokens.check(&token)) {
        Some(access) => go_home(&app, &headers, Some(access)),
        None => sign_in_form("That token is not right."),
    }
}

async fn sign_out(State(app): State<Arc<App>>, headers: HeaderMap) -> Response {
    go_home(&app, &headers, None)
}

/// The redirect also takes a link's token out of the address bar.
fn go_home(app: &App, headers: &HeaderMap, access: Option<Access>) -> Response {
    ([(header::SET_COOKIE, guard::cookie(app, headers, access))], Redirect::to("./")).into_response()
}

fn sign_in_form(complaint: &'static str) -> Response {
    let form = include_str!("assets/sign-in.html").replace("{complaint}", complaint);
    (StatusCode::UNAUTHORIZED, Html(form)).into_response()
}
