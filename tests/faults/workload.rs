//! The jobs under test. Each writes a row to `effects`, which says what it really did and when.

/// Microseconds since 1970, on the database's clock.
pub(crate) type Micros = i64;

/// 2020-01-01T00:00:00Z, from which every recurring job counts.
const ANCHOR: Micros = 1_577_836_800_000_000;
pub(crate) const GROUPS: [(&str, usize); 2] = [("one", 1), ("two", 2)];

pub(crate) const EFFECTS: &str = "
    CREATE TABLE effects (
        edition integer,
        run_id  bigint DEFAULT chime.run_id(),
        slot    timestamptz DEFAULT chime.scheduled_for(),
        key     text DEFAULT chime.idempotency_key(),
        began   timestamptz DEFAULT now(),
        ended   timestamptz DEFAULT clock_timestamp(),
        batched boolean DEFAULT starts_with(current_query(), 'CALL'))";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Schedule {
    EveryMillis(i64),
    /// A step that divides the minute.
    CronSeconds(i64),
    Once(Micros),
}

impl Schedule {
    /// The values of `(cron_expr, every, run_at, starts_at)`.
    pub(crate) fn columns(self) -> String {
        match self {
            Self::EveryMillis(millis) => format!("NULL, '{millis} ms', NULL, '2020-01-01Z'"),
            Self::CronSeconds(step) => format!("'*/{step} * * * * *', NULL, NULL, NULL"),
            Self::Once(at) => format!("NULL, NULL, timestamptz 'epoch' + '{at} microseconds', NULL"),
        }
    }

    /// The slots of a schedule that was in force after `from` and through `to`.
    pub(crate) fn slots(self, from: Micros, to: Micros) -> Vec<Micros> {
        let period = match self {
            Self::EveryMillis(millis) => millis * 1000,
            Self::CronSeconds(step) => step * 1_000_000,
            Self::Once(at) => return Vec::from_iter((at <= to).then_some(at)),
        };
        ((from - ANCHOR) / period + 1..=(to - ANCHOR) / period).map(|step| ANCHOR + step * period).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    /// One statement, so that a burst of them is batched.
    Quick,
    /// One statement that takes this many milliseconds.
    Slow(u32),
    /// One statement that fails in a third of its runs.
    Flaky,
    /// Writes, and then fails on its first attempt.
    FailsFirst,
    /// Writes, and then hangs on its first attempt.
    HangsFirst,
    NotTransactional,
}

/// What edits leave alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spec {
    pub work: Work,
    pub overlap: &'static str,
    pub catch_up: &'static str,
    pub on_crash: &'static str,
    pub max_attempts: usize,
    pub max_instances: usize,
    pub shards: i32,
    pub group: Option<&'static str>,
    pub jitter_millis: u32,
}

impl Spec {
    pub(crate) const COLUMNS: &str = "overlap, catch_up, on_crash, max_attempts, max_instances, shards, \
                                      concurrency_group, jitter, retry_backoff, timeout, task_data";

    pub(crate) fn of(work: Work) -> Self {
        Self {
            work,
            overlap: "queue",
            catch_up: "latest",
            on_crash: "retry",
            max_attempts: 1,
            max_instances: 1,
            shards: 1,
            group: None,
            jitter_millis: 0,
        }
    }

    pub(crate) fn values(&self) -> String {
        let Self { overlap, catch_up, on_crash, max_attempts, max_instances, shards, jitter_millis, .. } =
            self;
        let group = self.group.unwrap_or_default();
        let timeout = if self.work == Work::HangsFirst { "'300 ms'" } else { "NULL" };
        let options = if self.work == Work::NotTransactional { r#"{"transaction": false}"# } else { "{}" };
        format!(
            "'{overlap}', '{catch_up}', '{on_crash}', {max_attempts}, {max_instances}, {shards}, '{group}', \
             '{jitter_millis} ms', '50 ms', {timeout}, '{options}'"
        )
    }

    /// The edition shows in the effect, and so tells which definition ran.
    pub(crate) fn command(&self, edition: i32) -> String {
        let rest = match self.work {
            Work::Quick => String::new(),
            Work::Slow(millis) => format!("FROM pg_sleep({millis} / 1000.0)"),
            Work::Flaky => "WHERE 1 / (chime.run_id() % 3) >= 0".into(),
            Work::FailsFirst => "; SELECT 1 / (chime.attempt() - 1)".into(),
            Work::HangsFirst => "; SELECT pg_sleep(600) WHERE chime.attempt() = 1".into(),
            Work::NotTransactional => "FROM pg_sleep(0.05); SELECT pg_sleep(0.1)".into(),
        };
        format!("INSERT INTO effects (edition) SELECT {edition} {rest}")
    }
}

/// The recurring jobs: what they are called, how many there are, and their first schedule.
pub(crate) fn recurring_jobs() -> Vec<(&'static str, usize, Spec, Schedule)> {
    use Schedule::{CronSeconds, EveryMillis};
    use Work::*;
    let all = |work| Spec { catch_up: "all", ..Spec::of(work) };
    let slow = Spec::of(Slow(700));
    vec![
        ("burst", 24, Spec::of(Quick), CronSeconds(1)),
        ("burst-all", 8, all(Quick), EveryMillis(1000)),
        ("burst-flaky", 3, Spec { max_attempts: 2, ..Spec::of(Flaky) }, CronSeconds(1)),
        ("burst-slow", 2, Spec::of(Slow(70)), CronSeconds(1)),
        ("jittered", 1, Spec { jitter_millis: 300, ..all(Quick) }, EveryMillis(700)),
        ("queue", 1, slow, EveryMillis(500)),
        ("skip", 1, Spec { overlap: "skip", ..slow }, EveryMillis(500)),
        ("replace", 1, Spec { overlap: "replace", ..slow }, EveryMillis(500)),
        ("two-at-once", 1, Spec { max_instances: 2, ..slow }, EveryMillis(500)),
        ("failing", 1, Spec { max_attempts: 3, ..Spec::of(FailsFirst) }, EveryMillis(700)),
        ("hanging", 1, Spec { max_attempts: 2, ..Spec::of(HangsFirst) }, CronSeconds(2)),
        ("at-least-once", 2, Spec::of(NotTransactional), EveryMillis(700)),
        ("at-most-once", 2, Spec { on_crash: "fail", ..Spec::of(NotTransactional) }, EveryMillis(700)),
        ("sharded", 1, Spec { shards: 6, ..Spec::of(Slow(20)) }, EveryMillis(700)),
        ("sharded-all", 1, Spec { shards: 3, max_attempts: 2, ..all(Flaky) }, CronSeconds(2)),
        ("group-one", 3, Spec { group: Some("one"), ..Spec::of(Slow(80)) }, CronSeconds(1)),
        ("group-two", 4, Spec { group: Some("two"), ..Spec::of(Slow(80)) }, CronSeconds(1)),
    ]
}
