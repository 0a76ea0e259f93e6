//! The files in `deploy/`: the image and the Compose stack, under the same workload and checker.

use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use pgchime::connect::Target;

use crate::checker;
use crate::editor::Editor;
use crate::support::eventually;
use crate::support::process::binary;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
const PASSWORD: &str = "test-password";
const NODES: [&str; 2] = ["node1", "node2"];

/// Removes its containers, network, volume and image on drop.
struct Stack {
    /// Names the project and the image.
    name: String,
    postgres_port: u16,
    node_ports: [u16; 2],
}

impl Stack {
    fn up() -> Self {
        let ports = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [postgres_port, node_ports @ ..] = ports.map(|listener| listener.local_addr().unwrap().port());
        let stack = Self { name: format!("pgchime-test-{}", std::process::id()), postgres_port, node_ports };

        let context = tempfile::tempdir().unwrap();
        std::fs::copy(binary(), context.path().join("pgchime")).unwrap();
        let mut build = Command::new("docker");
        build.args([
            "build",
            "--target=prebuilt",
            "--tag",
            &stack.name,
            &format!("--file={DEPLOY}/Dockerfile"),
        ]);
        build.args(
            std::env::var("PGCHIME_TEST_BASE_IMAGE").map(|image| format!("--build-arg=BASE_IMAGE={image}")),
        );
        output_of(build.arg(context.path()));
        output_of(stack.compose().args(["up", "--detach", "--no-build"]));
        stack
    }

    fn compose(&self) -> Command {
        let mut command = Command::new("docker-compose");
        command.args(["--project-name", &self.name, "--file", &format!("{DEPLOY}/compose.yaml")]);
        command.envs(std::env::var("PGCHIME_TEST_IMAGE").map(|image| ("POSTGRES_IMAGE", image)));
        command.env("PGCHIME_IMAGE", &self.name).env("PGCHIME_TOKEN", "a-token-for-this-test-only");
        command.env("POSTGRES_PASSWORD", "test-superuser").env("PGCHIME_DB_PASSWORD", PASSWORD);
        command.env("POSTGRES_PORT", self.postgres_port.to_string());
        command
            .envs(["NODE1_PORT", "NODE2_PORT"].into_iter().zip(self.node_ports.map(|port| port.to_string())));
        command
    }

    fn url(&self) -> String {
        format!("postgresql://pgchime:{PASSWORD}@127.0.0.1:{}/app", self.postgres_port)
    }

    fn container(&self, service: &str) -> String {
        output_of(self.compose().args(["ps", "--quiet", service]))
    }

    async fn until_ready(&self) {
        let target = Target::parse(&self.url()).unwrap();
        eventually("PostgreSQL", async || target.connect().await.ok()).await;
        pgchime::connect::install_crypto();
        let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(5)).build().unwrap();
        for port in self.node_ports {
            for probe in ["healthz", "readyz"] {
                let url = format!("http://127.0.0.1:{port}/{probe}");
                eventually(&url, async || client.get(&url).send().await.ok()?.error_for_status().ok()).await;
            }
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.compose().args(["logs", "--tail=15"]).status();
        }
        let _ = self.compose().args(["down", "--volumes", "--timeout=2"]).output();
        let _ = Command::new("docker").args(["rmi", &self.name]).output();
    }
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

fn docker(args: &[&str]) -> String {
    output_of(Command::new("docker").args(args))
}

/// Goes on editing until the query returns true.
async fn edit_until(editor: &mut Editor, condition: &str) {
    eventually(condition, async || {
        editor.edit().await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        (editor.sql().await.text(condition).await == "t").then_some(())
    })
    .await;
}

async fn edit_until_both_nodes_run_jobs(stack: &Stack, editor: &mut Editor) {
    stack.until_ready().await;
    let now = editor.sql().await.text("SELECT clock_timestamp()").await;
    let busy = "SELECT count(DISTINCT node) = 2 FROM chime.runs WHERE status = 'succeeded'";
    edit_until(editor, &format!("{busy} AND scheduled_for > '{now}'::timestamptz + '1 s'")).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Docker and docker-compose"]
async fn the_compose_stack_keeps_the_guarantees_through_a_rolling_restart_and_a_partition() {
    let stack = Stack::up();
    stack.until_ready().await;
    let node = stack.container(NODES[0]);
    assert_ne!(docker(&["exec", &node, "id", "-u"]), "0");
    let mut editor = Editor::start(&stack.url(), 1).await;
    edit_until_both_nodes_run_jobs(&stack, &mut editor).await;
    let health = || docker(&["inspect", "--format={{.State.Health.Status}}", &node]);
    eventually("the health check to pass", async || (health() == "healthy").then_some(())).await;

    for service in NODES {
        output_of(stack.compose().args([
            "up",
            "--detach",
            "--no-build",
            "--no-deps",
            "--force-recreate",
            service,
        ]));
        edit_until_both_nodes_run_jobs(&stack, &mut editor).await;
    }
    let lost = editor.sql().await.text("SELECT job_name, error FROM chime.runs WHERE status = 'lost'").await;
    assert_eq!(lost, "", "a rolling restart loses no run");

    let (network, node) = (format!("{}_default", stack.name), stack.container(NODES[0]));
    docker(&["network", "disconnect", &network, &node]);
    edit_until(&mut editor, "SELECT string_agg(name, '') = 'node2' FROM chime.nodes").await;
    // The remaining node must catch up alone, while the other is still cut off.
    checker::judge(&mut editor).await.assert_clean();
    docker(&["network", "connect", &network, &node]);
    edit_until_both_nodes_run_jobs(&stack, &mut editor).await;

    let postgres = stack.container("postgres");
    docker(&["kill", &postgres]);
    docker(&["start", &postgres]);
    edit_until_both_nodes_run_jobs(&stack, &mut editor).await;
    checker::judge(&mut editor).await.assert_clean();
}
