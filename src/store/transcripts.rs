//! What an agent's run said, called and spent.

use serde::{Deserialize, Serialize};
use tokio_postgres::types::{Json, Type};

use super::values::Cells;
use super::{Result, Store};

#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct Transcript {
    pub model: String,
    pub turns: i32,
    pub input_tokens: i64,
    pub output_tokens: i64,
    pub entries: Vec<TranscriptEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
pub(crate) struct TranscriptEntry {
    /// `instruction`, `assistant`, `call` (whose text is the arguments), `result`, `error` or `note`.
    pub role: String,
    /// For a call, and for its result or error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    pub text: String,
}

impl Store {
    /// `None` unless this is a run of an agent job. It grows while the run is in progress.
    pub(crate) async fn transcript(&self, run_id: i64) -> Result<Option<Transcript>> {
        let sql = "SELECT model, turns, input_tokens, output_tokens, entries FROM chime.transcripts WHERE run_id = $1";
        let rows = self.query(sql, &[(&run_id, Type::INT8)]).await?;
        let Some(mut cells) = rows.first().map(Cells::of) else { return Ok(None) };
        Ok(Some(Transcript {
            model: cells.take()?,
            turns: cells.take()?,
            input_tokens: cells.take()?,
            output_tokens: cells.take()?,
            entries: cells.take::<Json<_>>()?.0,
        }))
    }

    #[cfg(feature = "agent")]
    pub(crate) async fn save_transcript(&self, run_id: i64, transcript: &Transcript) -> Result<()> {
        let sql = "INSERT INTO chime.transcripts (run_id, owner, model, turns, input_tokens, output_tokens, entries)
                   SELECT id, owner, $2, $3, $4, $5, $6 FROM chime.runs WHERE id = $1
                   ON CONFLICT (run_id) DO UPDATE SET turns = $3, input_tokens = $4, output_tokens = $5, entries = $6";
        let Transcript { model, turns, input_tokens, output_tokens, entries } = transcript;
        self.query(
            sql,
            &[
                (&run_id, Type::INT8),
                (model, Type::TEXT),
                (turns, Type::INT4),
                (input_tokens, Type::INT8),
                (output_tokens, Type::INT8),
                (&Json(entries), Type::JSONB),
            ],
        )
        .await?;
        Ok(())
    }
}
