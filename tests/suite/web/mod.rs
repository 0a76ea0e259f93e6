//! The dashboard, the JSON API, and the health and metrics endpoints.

use reqwest::{Method, RequestBuilder, Response};
use serde_json::Value;

use crate::support::{DEADLINE, Db, NodeProcess};

mod api;
mod browser;
mod guard;
mod live;

const TOKEN: &str = "a-token-with-full-access";
const READ_TOKEN: &str = "a-token-that-only-reads";

/// A node that listens, and its database.
struct Site {
    db: Db,
    node: NodeProcess,
    /// Without a slash at the end.
    url: String,
}

fn client() -> reqwest::Client {
    pgchime::connect::install_crypto();
    let builder = reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(DEADLINE);
    builder.redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

/// What a node printed as the dashboard's link.
async fn link_of(node: &NodeProcess) -> String {
    let line = node.logged("the dashboard is at").await;
    line[line.find("http://").unwrap()..].trim().to_owned()
}

async fn status_of(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers()[name].to_str().unwrap()
}

impl Site {
    async fn start(args: &[&str]) -> Self {
        let db = Db::new().await;
        let node =
            db.node(&[&["--listen", "0", "--token", TOKEN, "--read-token", READ_TOKEN], args].concat()).await;
        let url = link_of(&node).await.trim_end_matches('/').to_owned();
        Self { db, node, url }
    }

    /// `line` is a method and a path, as in `GET /api/jobs`.
    fn anonymous(&self, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        client().request(method.parse::<Method>().unwrap(), format!("{}{path}", self.url))
    }

    fn request(&self, line: &str) -> RequestBuilder {
        self.anonymous(line).bearer_auth(TOKEN)
    }

    /// The JSON answer, which must have this status.
    async fn call(&self, line: &str, body: &str, status: u16) -> Value {
        let response = self.request(line).body(body.to_owned()).send().await.unwrap();
        let (found, text) = (response.status(), response.text().await.unwrap());
        assert_eq!(found, status, "{line}: {text}");
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("{line}: {text}"))
    }

    async fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), "", 200).await
    }

    /// Each operation in the OpenAPI document, as a line for `request`, about the job `j` and the id 1.
    async fn operations(&self) -> Vec<String> {
        let document = self.get("/api/openapi.json").await;
        let mut lines = Vec::new();
        for (path, item) in document["paths"].as_object().unwrap() {
            let path = path.replace("{job}", "j").replace("{id}", "1");
            lines.extend(
                item.as_object()
                    .unwrap()
                    .keys()
                    .map(|method| format!("{} /api{path}", method.to_uppercase())),
            );
        }
        assert!(lines.len() > 25, "{lines:?}");
        lines
    }
}

/// One field of each item.
fn column(items: &Value, field: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}
