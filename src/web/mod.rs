//! The dashboard, the JSON API, and the health and metrics endpoints, as one axum router.
//!
//! ```no_run
//! # async fn example(url: &str, node: pgchime::Node) -> Result<(), Box<dyn std::error::Error>> {
//! let web = pgchime::web::Web::builder(url).token("a-long-random-secret").node(&node).build()?;
//! let app = axum::Router::new().nest_service("/cron", web.router());
//! axum::serve(tokio::net::TcpListener::bind("127.0.0.1:3000").await?, app).await?;
//! # Ok(()) }
//! ```

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::{Router, routing::get};
use tokio_util::sync::CancellationToken;
use tower_http::limit::RequestBodyLimitLayer;

use crate::store::Store;

mod api;
mod assets;
mod builder;
mod feed;
mod guard;
mod health;
mod metrics;
mod pages;
mod problem;
mod tokens;
mod unread;

pub use builder::WebBuilder;
pub use tokens::Access;

/// Room for a command and a `task_data` of 1 MiB each, escaped as JSON.
const MAX_BODY_BYTES: usize = 4 << 20;

/// The HTTP front end of one database.
pub struct Web {
    app: Arc<App>,
    mounted: Router,
}

struct App {
    store: Store,
    feed: feed::Feed,
    tokens: tokens::Tokens,
    site: guard::Site,
    node: Option<metrics::Observed>,
    closing: CancellationToken,
}

impl Web {
    /// Begins to describe one. It opens a few connections of its own, on demand.
    pub fn builder(database_url: impl Into<String>) -> WebBuilder {
        WebBuilder::new(database_url.into())
    }

    /// Every route. To put them under a prefix, use [`Router::nest_service`].
    pub fn router(&self) -> Router {
        let app = &self.app;
        let with_token = Router::new()
            .merge(assets::guarded())
            .nest("/api", api::routes())
            .merge(self.mounted.clone().with_state(()))
            .fallback(problem::no_such_path)
            .layer(from_fn_with_state(Arc::clone(app), guard::require_token));
        let routes = with_token
            .merge(pages::routes())
            .merge(assets::open())
            .layer(from_fn_with_state(Arc::clone(app), guard::require_own_site))
            // Probes and scrapers use whatever name their network gives the node, and learn nothing of the jobs.
            .route("/healthz", get(health::alive))
            .route("/readyz", get(health::ready))
            .route("/metrics", get(metrics::scrape))
            .layer(DefaultBodyLimit::disable())
            .layer(RequestBodyLimitLayer::new(MAX_BODY_BYTES))
            .layer(from_fn(unread::discard))
            .layer(map_response(problem::as_json))
            .layer(map_response(guard::harden))
            .with_state(Arc::clone(app));
        match app.site.prefix() {
            // Some proxies strip the prefix, and some pass it on.
            Some(prefix) => Router::new().nest_service(prefix, routes.clone()).fallback_service(routes),
            None => routes,
        }
    }

    /// The token with full access: the one given, or the one generated.
    pub fn token(&self) -> &str {
        self.app.tokens.full()
    }

    /// Ends the open event streams, which would hold up a graceful shutdown. The node's stop does that too.
    pub fn close(&self) {
        self.app.closing.cancel();
    }
}
