//! Nodes against PostgreSQL in a container, which is paused, stopped and restarted under them.
//!
//! `PGCHIME_TEST_IMAGE` names the image. Without a registry, `.ci/postgres-image` builds one.

#[allow(dead_code, unused_imports, reason = "shared with the main suite")]
#[path = "../suite/support/mod.rs"]
mod support;

use pgchime::connect::Target;
use testcontainers::core::IntoContainerPort;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt};

use support::scenes::*;
use support::{NodeProcess, Sql, eventually};

struct Scene {
    nodes: [NodeProcess; 2],
    url: String,
    postgres: ContainerAsync<GenericImage>,
}

impl Scene {
    /// Two nodes with ticking jobs, and the job `long`, which hangs on its first attempt with a row locked.
    async fn start(lease: &str) -> Self {
        let image = std::env::var("PGCHIME_TEST_IMAGE").unwrap_or_else(|_| "postgres:17-alpine".into());
        let (name, tag) =
            image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((&image, "latest"));
        // A port that Docker chooses would change with each restart.
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let password = format!("{:032x}", rand::random::<u128>());
        let request = GenericImage::new(name, tag)
            .with_mapped_port(port, 5432.tcp())
            .with_env_var("POSTGRES_PASSWORD", &password);
        let postgres = request.start().await.unwrap();

        let url = format!("postgresql://postgres:{password}@127.0.0.1:{port}/postgres");
        let sql = connect_when_up(&url).await;
        let flags = ["--node-name=n", lease];
        let nodes = tokio::join!(node_at(&url, &flags), node_at(&url, &flags)).into();
        add_tickers(&sql, 6).await;
        run_once(&sql, "long", hanging_increment(&sql).await, "").await;
        until_waiting(&sql, "PgSleep", 1).await;
        assert_ticking(&sql).await;
        Self { nodes, url, postgres }
    }

    async fn until_nodes_log(&self, text: &str) {
        for node in &self.nodes {
            node.logged(text).await;
        }
    }

    async fn assert_recovered(&self) {
        let sql = connect_when_up(&self.url).await;
        until_runs(&sql, "long", "lost@n succeeded@n").await;
        assert_eq!(sql.text("SELECT n FROM counter").await, "1");
        assert_ticking(&sql).await;
        run_once(&sql, "afterwards", "SELECT", "").await;
        until_runs(&sql, "afterwards", "succeeded@n").await;
        let converged =
            "SELECT count(*) FROM chime.nodes WHERE listening AND applied_version = chime.global_version()";
        sql.until_text(converged, "2").await;
    }
}

async fn connect_when_up(url: &str) -> Sql {
    let target = Target::parse(url).unwrap();
    Sql(eventually("PostgreSQL to accept logins", async || target.connect().await.ok()).await)
}

#[tokio::test]
async fn a_pause_shorter_than_the_lease_loses_no_run() {
    let scene = Scene::start("--lease=10m").await;
    scene.postgres.pause().await.unwrap();
    // The fault itself: long enough for several slots to pass.
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    scene.postgres.unpause().await.unwrap();

    let sql = connect_when_up(&scene.url).await;
    assert_ticking(&sql).await;
    until_runs(&sql, "long", "running@n").await;
    assert_eq!(sql.text("SELECT job_name FROM chime.runs WHERE status = 'lost'").await, "");
}

#[tokio::test]
async fn nodes_start_afresh_after_a_pause_longer_than_the_lease() {
    let scene = Scene::start("--lease=4s").await;
    scene.postgres.pause().await.unwrap();
    scene.until_nodes_log("the lease was lost").await;
    scene.postgres.unpause().await.unwrap();
    scene.assert_recovered().await;
}

#[tokio::test]
async fn nodes_wait_for_a_stopped_server() {
    let scene = Scene::start("--lease=4s").await;
    scene.postgres.stop_with_timeout(Some(30)).await.unwrap();
    scene.until_nodes_log("the lease was lost").await;
    scene.postgres.start().await.unwrap();
    scene.assert_recovered().await;
}

#[tokio::test]
async fn nodes_ride_out_a_killed_and_restarted_server() {
    let scene = Scene::start("--lease=1m").await;
    scene.postgres.stop_with_timeout(Some(0)).await.unwrap();
    scene.postgres.start().await.unwrap();
    scene.assert_recovered().await;
}
