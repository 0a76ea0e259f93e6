//! Alerts in the form that each kind of channel takes. Every function needs at least one alert.

use serde_json::{Value, json};

use crate::store::Alert;

/// A message with more alerts than this has one line for each, and no details.
const FEW: usize = 5;

/// Names a message, so that a receiver can drop a second copy. A retry may have more alerts, and is then new.
pub(super) fn key(alerts: &[Alert]) -> String {
    match alerts {
        [alert] => alert.key.clone(),
        _ => format!("{}.{}", alerts[0].key, alerts.len()),
    }
}

pub(super) fn webhook(alert: &Alert) -> Value {
    let mut body = json!(alert);
    body["summary"] = headline(alert, quoted).into();
    body
}

pub(super) fn slack(alerts: &[Alert]) -> Value {
    let code = |text: &str| format!("`{}`", inert(&text.replace(char::is_control, " ")));
    let mut text = format!("pgchime on {}:", code(&origin(&alerts[0])));
    for alert in alerts {
        text += &format!("\n{}", headline(alert, code));
        if let Some(detail) = alert.detail.as_ref().filter(|_| alerts.len() <= FEW) {
            text += &format!("\n```\n{}\n```", inert(detail));
        }
    }
    json!({"text": text, "unfurl_links": false, "unfurl_media": false})
}

/// The subject and the body.
pub(super) fn mail(alerts: &[Alert]) -> (String, String) {
    let more = if alerts.len() > 1 { format!(", and {} more", alerts.len() - 1) } else { String::new() };
    let subject = format!("[pgchime {}] {}{more}", origin(&alerts[0]), headline(&alerts[0], quoted));
    let paragraph = |alert: &Alert| {
        let detail: String =
            alert.detail.iter().flat_map(|text| text.lines()).map(|line| format!("    {line}\n")).collect();
        format!("{} {}\n{detail}", alert.created_at.format("%F %T UTC"), headline(alert, quoted))
    };
    (subject, alerts.iter().map(paragraph).collect::<Vec<_>>().join("\n"))
}

fn headline(alert: &Alert, quote: impl Fn(&str) -> String) -> String {
    match &alert.job_name {
        Some(name) => format!("job {} {}", quote(name), alert.summary),
        None => alert.summary.clone(),
    }
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace(char::is_control, " "))
}

fn origin(alert: &Alert) -> String {
    alert
        .environment
        .iter()
        .fold(alert.database.clone(), |database, environment| format!("{environment}/{database}"))
}

/// Text that cannot leave its code span, link, or mention anyone. Servers that copy Slack's format act on a bare
/// `@channel`, so a space of no width follows each `@`.
fn inert(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('`', "'")
        .replace('@', "@\u{200b}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alert(name: &str, detail: &str) -> Alert {
        let (job_name, detail) = (Some(name.into()), Some(detail.into()));
        Alert { job_name, detail, summary: "has failed".into(), database: "app".into(), ..Alert::default() }
    }

    #[test]
    fn users_text_stays_text_in_slack() {
        let body = slack(&[alert("a`\n<!channel>", "``` <https://x|y> & @here")]);
        assert_eq!(
            body["text"],
            "pgchime on `app`:\njob `a' &lt;!channel&gt;` has failed\n```\n''' &lt;https://x|y&gt; &amp; @\u{200b}here\n```"
        );
    }

    #[test]
    fn a_flood_is_one_line_for_each_alert() {
        let alerts = vec![alert("a", "boom"); 50];
        assert_eq!(slack(&alerts)["text"].as_str().unwrap().lines().count(), 51);
        assert_eq!(mail(&alerts).0, "[pgchime app] job \"a\" has failed, and 49 more");
    }
}
