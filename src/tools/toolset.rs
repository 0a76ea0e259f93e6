//! What every tool has in common, whether a model calls it through MCP, `ask` or an agent job.

use futures::future::BoxFuture;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(crate) type ToolResult<T = String> = Result<T, ToolError>;

pub(crate) trait Toolset: Send + Sync {
    fn specs(&self) -> Vec<ToolSpec>;

    /// `name` is one of `specs`.
    fn call<'a>(&'a self, name: &'a str, arguments: Map<String, Value>) -> BoxFuture<'a, ToolResult>;
}

#[derive(Clone)]
pub(crate) struct ToolSpec {
    pub name: String,
    pub description: String,
    pub schema: Map<String, Value>,
}

impl ToolSpec {
    /// The schema comes from `A`, in the plain subset that every provider takes.
    pub(crate) fn of<A: JsonSchema>(name: &str, description: impl Into<String>) -> Self {
        let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
        let generated = settings.into_generator().into_root_schema_for::<A>().to_value();
        let mut properties = generated["properties"].as_object().cloned().unwrap_or_default();
        for property in properties.values_mut().filter_map(Value::as_object_mut) {
            property.retain(|key, _| ["type", "description", "items"].contains(&key.as_str()));
            // An optional argument is left out, rather than null.
            if let Some(plain) = property.get("type").and_then(|types| types.get(0)).cloned() {
                property.insert("type".into(), plain);
            }
        }
        let mut schema =
            Map::from_iter([("type".into(), "object".into()), ("properties".into(), properties.into())]);
        schema.extend(generated.get("required").map(|required| ("required".into(), required.clone())));
        Self { name: name.into(), description: description.into(), schema }
    }
}

/// Models fill arguments that they have no use for with null or an empty string. Both count as absent.
pub(crate) fn read_arguments<A: DeserializeOwned>(mut arguments: Map<String, Value>) -> ToolResult<A> {
    arguments
        .retain(|_, value| !value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty()));
    serde_path_to_error::deserialize(Value::from(arguments))
        .map_err(|error| format!("the arguments are not valid: {error}. Follow the tool's schema.").into())
}

/// Words from which a model can correct its call.
#[derive(Debug)]
pub(crate) struct ToolError(pub String);

impl<T: std::fmt::Display> From<T> for ToolError {
    fn from(error: T) -> Self {
        Self(error.to_string())
    }
}

pub(crate) fn no_such_tool(name: &str, specs: &[ToolSpec]) -> ToolError {
    let names: Vec<_> = specs.iter().map(|spec| spec.name.as_str()).collect();
    format!("the tool {:?} is not available here. The tools are: {}.", cut(name, 100), names.join(", "))
        .into()
}

/// At most `bytes` of `text`, and a mark where more followed.
pub(crate) fn cut(text: &str, bytes: usize) -> String {
    match text.len() > bytes {
        true => format!("{}[cut: {} bytes in all]", &text[..text.floor_char_boundary(bytes)], text.len()),
        false => text.into(),
    }
}
