//! How `jsonb` and `interval` values travel to and from front ends.

use std::error::Error;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;
use tokio_postgres::types::{self, FromSql, Type, accepts};

use super::values::Interval;
use crate::schedule::format_interval;

/// JSON kept as its text, so that no number is rounded.
///
/// Deserialize it straight from text: `#[serde(flatten)]` refuses it, and a `serde_json::Value` on the way
/// has rounded already.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
#[cfg_attr(feature = "web", derive(utoipa::ToSchema), schema(value_type = Value))]
pub(crate) struct Json(Box<RawValue>);

impl Json {
    pub(crate) fn as_str(&self) -> &str {
        self.0.get()
    }
}

impl FromStr for Json {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text)
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromSql<'_> for Json {
    fn from_sql(sql_type: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self(types::Json::from_sql(sql_type, raw)?.0))
    }

    accepts!(JSON, JSONB);
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_interval(self.0))
    }
}

impl Serialize for Interval {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "web")]
impl utoipa::PartialSchema for Interval {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        String::schema()
    }
}

#[cfg(feature = "web")]
impl utoipa::ToSchema for Interval {}
