//! The files that the page loads, which are part of the binary.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

macro_rules! files {
    ($content_type:literal: $($name:literal),*) => {
        Router::new()$(.route(
            concat!("/assets/", $name),
            get(async || ([(CONTENT_TYPE, $content_type)], include_str!(concat!("assets/", $name)))),
        ))*
    };
}

/// What the sign-in form needs, and so no token.
pub(super) fn open<S: Clone + Send + Sync + 'static>() -> Router<S> {
    files!("text/css; charset=utf-8": "base.css").merge(files!("image/svg+xml": "icon.svg"))
}

pub(super) fn guarded<S: Clone + Send + Sync + 'static>() -> Router<S> {
    files!("text/css; charset=utf-8": "pages.css").merge(files!("text/javascript; charset=utf-8":
        "api.js", "charts.js", "dom.js", "editor.js", "feed.js", "fields.js", "format.js", "gaps.js", "job.js",
        "jobs.js", "main.js", "overview.js", "run.js", "runs.js", "sql.js", "timeline.js", "widgets.js"
    ))
}
