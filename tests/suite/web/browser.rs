//! The dashboard in headless Chromium, driven through `chromedriver` on the PATH.

use fantoccini::elements::Element;
use fantoccini::key::Key;
use fantoccini::{Client, ClientBuilder, Locator};
use futures::FutureExt;
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};

use super::{READ_TOKEN, Site, TOKEN};
use crate::support::{DEADLINE, NodeProcess, eventually};

struct Browser(Client);

/// Closes the browser even when the test fails, since ending its driver would leave it running.
async fn with_browser(test: impl AsyncFnOnce(&Browser)) {
    let driver =
        NodeProcess::spawn(tokio::process::Command::new("chromedriver").arg("--port=0").kill_on_drop(true));
    let started = driver.logged("started successfully on port").await;
    let port = started.trim_end_matches('.').rsplit(' ').next().unwrap();
    let args = [
        "--headless=new",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--window-size=1400,1000",
    ];
    let capabilities = json!({"goog:chromeOptions": {"args": args}}).as_object().unwrap().clone();
    let mut builder = ClientBuilder::new(HttpConnector::new());
    let browser = Browser(
        builder.capabilities(capabilities).connect(&format!("http://127.0.0.1:{port}")).await.unwrap(),
    );
    let outcome = std::panic::AssertUnwindSafe(test(&browser)).catch_unwind().await;
    if outcome.is_err() {
        eprintln!("--- the page shows:\n{}", browser.text("body").await);
    }
    browser.0.close().await.unwrap();
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

impl Browser {
    async fn open(&self, url: &str) {
        self.0.goto(url).await.unwrap();
    }

    async fn eval(&self, expression: &str) -> Value {
        self.0.execute(&format!("return {expression}"), vec![]).await.unwrap_or_default()
    }

    async fn text(&self, css: &str) -> String {
        self.eval(&format!("document.querySelector({css:?})?.innerText"))
            .await
            .as_str()
            .unwrap_or_default()
            .into()
    }

    async fn shows(&self, css: &str, text: &str) {
        eventually(&format!("{text:?} in {css}"), async || self.text(css).await.contains(text).then_some(()))
            .await;
    }

    async fn find(&self, locator: Locator<'_>) -> Element {
        let wait = self.0.wait().at_most(DEADLINE).every(std::time::Duration::from_millis(30));
        wait.for_element(locator).await.unwrap()
    }

    async fn type_in(&self, css: &str, keys: &str) {
        let field = self.find(Locator::Css(css)).await;
        field.clear().await.unwrap();
        field.send_keys(keys).await.unwrap();
    }

    /// By keyboard, so each use also shows that the control can be reached without a mouse.
    async fn press(&self, label: &str) {
        let path = format!("//*[self::a or self::button or self::summary][normalize-space() = '{label}']");
        self.find(Locator::XPath(&path)).await.send_keys(&Key::Enter).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn a_job_is_created_and_a_stale_edit_keeps_what_was_typed() {
    let site = Site::start(&["--public-url", "http://localhost/cron/"]).await;
    with_browser(async |browser| {
        browser.open(&format!("{}/cron/#/jobs/new", site.url)).await;
        browser.type_in("#token", &format!("{TOKEN}{}", Key::Enter)).await;
        browser.type_in("#name", "report").await;
        browser.type_in("#command", "SELECT 'it''s', $$\\$$").await;
        browser.type_in("#task_data", r#"{"args": {"n": 12345678901234567891}}"#).await;
        browser.type_in("#cron_expr", "0 25 * * *").await;
        browser.shows("#cron_expr-complaint", "25").await;
        browser.type_in("#cron_expr", "0 0 30 2 *").await;
        browser.press("Create job").await;
        browser.shows(".field:focus-within .complaint", "never fires").await;
        browser.type_in("#cron_expr", "30 2 * * *").await;
        browser.type_in("#timezone", "Asia/Tokyo").await;
        browser.shows("#preview", "02:30:00 JST").await;
        browser.press("Failures and retries").await;
        browser.type_in("#max_attempts", "1.5").await;
        browser.press("Failures and retries").await;
        browser.press("Create job").await;
        browser.shows(".field:focus-within", "max_attempts").await;
        browser.type_in("#max_attempts", "0").await;
        browser.press("Create job").await;
        browser.shows("#max_attempts-complaint", "out of range").await;
        browser.type_in("#max_attempts", "3").await;
        browser.type_in("#timeout", "1h30m").await;

        let sql = browser.text(".side pre").await;
        browser.press("Create job").await;
        browser.shows("h1", "report").await;
        site.db.exec(&sql.replace("'report'", "'by-sql'")).await;
        let rows = site.db.rows("SELECT command, task_data, cron_expr, timezone, max_attempts, timeout FROM chime.cron_jobs").await;
        assert_eq!(rows, [r#"SELECT 'it''s', $$\$$|{"args": {"n": 12345678901234567891}}|30 2 * * *|Asia/Tokyo|3|01:30:00"#; 2]);

        browser.press("Edit").await;
        browser.type_in("#description", "mine").await;
        site.db.exec("UPDATE chime.cron_jobs SET command = 'SELECT 2', enabled = false").await;
        browser.press("Save").await;
        browser.shows(".editor .notice", "command is now SELECT 2").await;
        let row = "SELECT description, command, enabled FROM chime.cron_jobs WHERE name = 'report'";
        assert_eq!(site.db.text(row).await, "|SELECT 2|f");
        browser.press("Save").await;
        site.db.until_text(row, "mine|SELECT 2|f").await;

        for (label, state) in [("Resume", "scheduled"), ("Pause", "paused"), ("Delete", "deleted"), ("Restore", "paused")] {
            browser.press(label).await;
            browser.shows("h1 .badge", state).await;
        }
    })
    .await;
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn pages_follow_sql_edits_show_markup_as_text_and_fit_a_phone() {
    const MARKUP: &str = "<img src=x onerror=alert(1)>";
    let mut site = Site::start(&[]).await;
    with_browser(async |browser| {
        browser.open(&format!("{}/?token={TOKEN}", site.url)).await;
        browser.shows("main", "Nothing is scheduled").await;
        assert_eq!(browser.eval("location.search").await, "");
        site.db
            .exec(&format!(
                "SELECT chime.schedule('{MARKUP}', '@yearly', $$SELECT '{MARKUP}'::int$$, description => repeat('long', 99));
                 SELECT chime.schedule('other', '@yearly', 'SELECT');
                 SELECT chime.backfill('{MARKUP}', '2020-01-01Z', '2020-01-02Z')"
            ))
            .await;
        browser.shows(".attention .reason", MARKUP).await;
        site.db.exec("SELECT chime.schedule('never', '0 0 30 2 *', 'SELECT')").await;
        browser.shows(".tile", "1 failing · 1 cannot run").await;

        browser.0.set_window_size(390, 800).await.unwrap();
        let pages = [("/", ".timeline"), ("/jobs", ".jobs"), ("/runs", ".runs"), ("/runs/1", "pre"), ("/jobs/1/edit", "h1"), ("/jobs/1", ".why")];
        for (path, css) in pages {
            browser.open(&format!("{}/#{path}", site.url)).await;
            browser.shows(css, MARKUP).await;
            assert_eq!(browser.eval("document.querySelectorAll('main img').length").await, 0, "{path}");
            assert_eq!(browser.eval("document.documentElement.scrollWidth <= innerWidth").await, true, "{path}");
        }
        site.db.exec("UPDATE chime.cron_jobs SET command = 'SELECT'").await;
        browser.press("Backfill").await;
        site.db.until("SELECT count(*) = 0 FROM chime.gaps").await;

        site.db.exec("INSERT INTO chime.cron_jobs (name, command) SELECT 'z' || n, 'SELECT' FROM generate_series(101, 199) n").await;
        browser.press("Jobs").await;
        browser.press("Next page").await;
        browser.shows(".jobs", "z190").await;
        assert_eq!(browser.eval("scrollY").await, 0);
        browser.type_in("#search", "OTH").await;
        eventually("one row", async || (browser.eval("document.querySelectorAll('.jobs tbody tr').length").await == 1).then_some(())).await;
        assert_eq!(browser.eval("document.activeElement.value").await, "OTH");

        browser.press("Sign out").await;
        browser.type_in("#token", &format!("{READ_TOKEN}{}", Key::Enter)).await;
        browser.shows("#live", "live").await;
        browser.open(&format!("{}/#/jobs/2", site.url)).await;
        browser.shows("h1", "other").await;
        assert_eq!(browser.text(".heading .actions").await, "");
        site.db.exec("DELETE FROM chime.cron_jobs WHERE id = 1").await;
        browser.open(&format!("{}/#/jobs/1", site.url)).await;
        browser.shows("h1", "removed").await;
        browser.shows(".runs", "succeeded").await;
        site.node.stop().await;
        browser.shows("#banner", "does not answer").await;
    })
    .await;
}
