//! The OpenAPI document, generated from the handlers and their types.

use std::sync::LazyLock;

use axum::Json;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, ResponseBuilder};
use utoipa::{Modify, OpenApi};

use super::{Problem, feed, jobs, preview, repair, runs, status};
use crate::store::JobState;

#[derive(OpenApi)]
#[openapi(
    // Relative to this document, so it holds under any prefix.
    servers((url = ".")),
    security(("token" = [])),
    components(schemas(Problem, JobState)),
    modifiers(&Shared),
    paths(
        jobs::list_jobs, jobs::create_job, jobs::get_job, jobs::update_job, jobs::delete_job, jobs::restore_job,
        jobs::pause_job, jobs::resume_job, jobs::list_changes,
        runs::run_now, runs::list_runs, runs::get_run, runs::cancel_run, runs::retry_run, runs::list_outcomes,
        repair::explain, repair::list_gaps, repair::start_backfill, repair::list_backfills, repair::get_backfill,
        repair::cancel_backfill,
        preview::preview, status::get_status, status::pause_all, status::resume_all, status::get_choices,
        status::get_session, feed::events,
    )
)]
struct Api;

/// What all operations have in common.
struct Shared;

impl Modify for Shared {
    fn modify(&self, document: &mut openapi::OpenApi) {
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme("token", bearer);
        let problem = ResponseBuilder::new()
            .description("Why the request failed")
            .content("application/json", Content::new(Some(Ref::from_schema_name("Problem"))))
            .build();
        let items = document.paths.paths.values_mut();
        for operation in items
            .flat_map(|item| [&mut item.get, &mut item.post, &mut item.patch, &mut item.delete])
            .flatten()
        {
            operation.responses.responses.insert("default".into(), problem.clone().into());
        }
    }
}

pub(super) async fn document() -> Json<&'static openapi::OpenApi> {
    static DOCUMENT: LazyLock<openapi::OpenApi> = LazyLock::new(Api::openapi);
    Json(&DOCUMENT)
}
