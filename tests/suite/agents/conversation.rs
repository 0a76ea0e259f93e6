//! The tool loop, against each provider's format.

use serde_json::json;

use super::model::{Api, KEY, Model, Reply, call, text};
use super::{add_agent, assert_has};
use crate::support::{Db, NodeProcess};

async fn scene(api: Api) -> (Db, Model, NodeProcess) {
    let (db, model) = (Db::new().await, Model::start(api).await);
    add_agent(&db, "job", json!({})).await;
    let node = db.node(&model.flags()).await;
    (db, model, node)
}

#[tokio::test]
async fn each_of_several_calls_gets_its_result_or_error() {
    for api in [Api::OpenAi, Api::Anthropic] {
        let (db, model, _node) = scene(api).await;
        model.will([
            Reply::Calls(vec![
                ("time_now", json!({ "timezone": "asia/tokyo" })),
                ("time_now", json!("{\"timezone\": ")),
                ("time_now", json!({ "zone": 1 })),
                ("add_job", json!({ "at": "in 1 minute", "command": "Do it" })),
                ("time_now", if api == Api::OpenAi { json!("") } else { json!({}) }),
            ]),
            text("Done."),
        ]);
        assert_eq!(db.run_now("job").await, "succeeded|Done.|");
        assert_eq!(model.tools(), ["time_now"]);
        let expected =
            ["+09:00", "no JSON object", "unknown field `zone`", "\"add_job\" is not available", "weekday"];
        assert_eq!(model.results().len(), expected.len());
        model.results().iter().zip(expected).for_each(|(result, part)| assert_has(result, part));
        assert_eq!(
            db.text("SELECT turns, input_tokens, output_tokens FROM chime.transcripts").await,
            "2|200|20"
        );
    }
}

#[tokio::test]
async fn a_busy_endpoint_is_asked_again_and_a_cut_reply_is_not_acted_on() {
    for api in [Api::OpenAi, Api::Anthropic] {
        let (db, model, _node) = scene(api).await;
        model.will([
            Reply::Status(429, "0"),
            Reply::Status(529, "0"),
            Reply::Truncated("time_now"),
            text("Done."),
        ]);
        assert_eq!(db.run_now("job").await, "succeeded|Done.|");
        assert_eq!(model.results(), [""; 0]);
        assert_has(&model.requests()[3].to_string(), "cut off at the length limit");

        model.will([(); 3].map(|()| Reply::Truncated("time_now")));
        assert_has(&db.run_now("job").await, "failed||3 replies in a row were cut off");

        model.will([Reply::Status(401, "0")]);
        let refused = db.run_now("job").await;
        assert!(
            refused.contains("401") && refused.contains("--model-key") && !refused.contains(KEY),
            "{refused}"
        );
        assert_eq!(model.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_long_retry_after_is_left_to_the_next_attempt() {
    let (db, model, _node) = scene(Api::OpenAi).await;
    db.exec("UPDATE chime.cron_jobs SET max_attempts = 2, retry_backoff = '0'").await;
    model.will([Reply::Status(429, "600")]);
    assert_has(&db.run_now("job").await, "429");
    db.until("SELECT not_before > now() + '9 minutes' FROM chime.active_runs WHERE attempt = 2").await;
}

#[tokio::test]
async fn the_turn_and_token_caps_end_an_agent_that_loops() {
    let (db, model, _node) = scene(Api::OpenAi).await;
    for (options, error, turns) in [
        (json!({ "max_turns": 1000 }), "cap of 30 turns", 30),
        (json!({ "max_turns": 2 }), "cap of 2 turns", 2),
        (json!({ "max_tokens": 300 }), "cap of 300 tokens, with 330 used", 3),
    ] {
        add_agent(&db, "job", options).await;
        model.will((0..40).map(|_| call("time_now", json!({}))));
        assert_has(&db.run_now("job").await, &format!("failed||stopped at the {error}"));
        assert_eq!(model.requests().len(), turns);
    }
}

#[tokio::test]
async fn an_agent_that_gives_up_or_says_nothing_has_failed() {
    let (db, model, _node) = scene(Api::Anthropic).await;
    model.will([text("**FAILED:** there is no such table"), text("")]);
    assert_eq!(db.run_now("job").await, "failed||the agent gave up: there is no such table");
    assert_eq!(db.run_now("job").await, "failed||the model's reply was empty");
}

#[tokio::test]
async fn a_timeout_keeps_the_transcript_so_far() {
    let (db, model, _node) = scene(Api::OpenAi).await;
    db.exec("UPDATE chime.cron_jobs SET timeout = '2 s'").await;
    model.will([call("time_now", json!({})), Reply::Never]);
    assert_has(&db.run_now("job").await, "timed_out");
    assert_eq!(
        db.text("SELECT entries -> 0 ->> 'text', entries -> 2 ->> 'role' FROM chime.transcripts").await,
        "Do it|result"
    );
}

#[tokio::test]
async fn a_transcript_is_redacted_and_capped_and_goes_with_its_run() {
    let (db, model, _node) = scene(Api::OpenAi).await;
    let flood = || ("time_now", json!({ "timezone": format!("{KEY} {}", "x".repeat(40_000)) }));
    model.will([
        Reply::Text(format!("a\0b {KEY}")),
        Reply::Calls((0..20).map(|_| flood()).collect()),
        text("Done."),
    ]);
    assert!(!db.run_now("job").await.contains(KEY));
    assert_has(&db.run_now("job").await, "succeeded");
    let stored = format!("SELECT strpos(entries::text, '{KEY}'), length(entries::text) < 530000, left(entries -> -1 ->> 'text', 3)
                          FROM chime.transcripts ORDER BY run_id");
    assert_eq!(db.rows(&stored).await, ["0|t|a\u{fffd}b", "0|t|The"]);

    db.until("SELECT count(*) = 2 FROM ONLY chime.runs").await;
    db.exec("DELETE FROM chime.runs WHERE id = (SELECT min(id) FROM chime.runs)").await;
    assert_eq!(db.text("SELECT run_id = (SELECT id FROM chime.runs) FROM chime.transcripts").await, "t");
    db.exec("TRUNCATE chime.runs").await;
    assert_eq!(db.text("SELECT count(*) FROM chime.transcripts").await, "0");
}
