//! The JSON Schema of manifests, for editors. It is made from the API's types, and widened by the short ways of writing them.

use serde_json::{Value, json};
use utoipa::{PartialSchema, ToSchema};

use crate::Manifest;

/// Those that may also be given as a single word, such as `gang: true` or `schedule: "@daily"`.
const WITH_SHORT_FORM: [&str; 10] = [
    "Approval",
    "Call",
    "Check",
    "Executors",
    "Gang",
    "Limit",
    "Schedule",
    "ServicePort",
    "Speculation",
    "Stateful",
];
const PARTS: [&str; 11] = [
    "Cluster",
    "Job",
    "NodeRules",
    "Pool",
    "Queue",
    "Routine",
    "Runtime",
    "Service",
    "Serving",
    "Task",
    "Workflow",
];
const SCALAR: [&str; 3] = ["string", "number", "boolean"];

pub fn json_schema() -> Value {
    let mut named = Vec::new();
    Manifest::schemas(&mut named);
    let types: Value = named.into_iter().map(|(name, schema)| (name, json!(schema))).collect();
    let mut definitions = json!({});
    for (name, schema) in types.as_object().into_iter().flatten() {
        let schema = widen(flatten(schema, &types), &types);
        definitions[name] = if WITH_SHORT_FORM.contains(&name.as_str()) {
            json!({"anyOf": [{"type": SCALAR}, schema]})
        } else {
            schema
        };
    }
    let (text, switch) = (json!({"type": "string"}), json!({"type": "boolean"}));
    let fields = json!({"from": text, "sha256": text, "to": text, "unpack": switch, "executable": switch});
    let in_full =
        json!({"type": "object", "required": ["from"], "properties": fields, "additionalProperties": false});
    definitions["Source"] = json!({"anyOf": [text, in_full]});
    // These are written as parts of others.
    definitions
        .as_object_mut()
        .into_iter()
        .for_each(|all| all.retain(|name, _| !PARTS.contains(&name.as_str())));
    let kinds = json!(Manifest::schema())["oneOf"].as_array().cloned().unwrap_or_default();
    let kinds: Vec<_> = kinds.iter().map(|kind| widen(flatten(kind, &types), &types)).collect();
    let names: Vec<_> = kinds.iter().map(|kind| &kind["properties"]["kind"]["enum"][0]).collect();
    // By `if`, an editor reports the mistakes of the kind that is meant, and not of all the others.
    let case = |kind: &Value| {
        let mut fields = kind.clone();
        fields["patternProperties"] = json!({"^x-": {}});
        json!({"if": {"properties": {"kind": kind["properties"]["kind"]}}, "then": fields})
    };
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A manifest of Neap's",
        "type": "object",
        "required": ["kind"],
        "properties": {"kind": {"enum": names}},
        "allOf": kinds.iter().map(case).collect::<Vec<_>>(),
        "definitions": definitions,
    })
}

fn referred(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.rsplit('/').next()
}

/// Makes one object of the parts of an `allOf`, so that other fields can be refused.
fn flatten(schema: &Value, types: &Value) -> Value {
    let Some(parts) = schema["allOf"].as_array() else { return schema.clone() };
    let (mut properties, mut required) = (serde_json::Map::new(), Vec::new());
    for part in parts.iter().map(|part| flatten(referred(part).map_or(part, |name| &types[name]), types)) {
        properties.extend(part["properties"].as_object().cloned().unwrap_or_default());
        required.extend(part["required"].as_array().cloned().unwrap_or_default());
    }
    json!({"type": "object", "properties": properties, "required": required})
}

fn widen(mut schema: Value, types: &Value) -> Value {
    let Some(keywords) = schema.as_object_mut() else { return schema };
    keywords.retain(|keyword, _| !matches!(keyword.as_str(), "default" | "format" | "propertyNames"));
    if let Some(choices) = keywords.remove("oneOf") {
        keywords.insert("anyOf".into(), choices);
    }
    let widen = |inner: &mut Value| *inner = widen(flatten(inner, types), types);
    for (keyword, inner) in keywords.iter_mut() {
        match (keyword.as_str(), inner) {
            ("items" | "additionalProperties", inner) => widen(inner),
            ("properties", Value::Object(fields)) => fields.values_mut().for_each(widen),
            ("anyOf", Value::Array(choices)) => choices.iter_mut().for_each(widen),
            _ => {}
        }
    }
    if let Some(name) = referred(&schema) {
        schema["$ref"] = format!("#/definitions/{name}").into();
    }
    let is = |kind: &str| {
        schema["type"] == kind || schema["type"].as_array().is_some_and(|kinds| kinds.contains(&kind.into()))
    };
    match () {
        // A single value stands for a list of one, and a list of locks for a limit of one each.
        _ if is("array") => {
            return json!({"description": schema["description"].as_str().unwrap_or_default(), "anyOf": [schema["items"], schema]});
        }
        _ if is("string") && schema["enum"].is_null() => {
            schema["type"] = json!([&SCALAR[..], &["null"]].concat())
        }
        _ if schema["properties"].is_object() => add_spellings(&mut schema),
        _ => {}
    }
    schema
}

/// Fields that are read, and then kept as others.
fn add_spellings(schema: &mut Value) {
    let (fields, words) = (&mut schema["properties"], json!({"type": ["string", "array"]}));
    if fields.get("max_per").is_some() {
        fields["unique"] = words.clone();
    }
    if let Some(locks) = fields.get_mut("locks") {
        *locks = json!({"description": locks["description"], "anyOf": [locks, words]});
    }
    if fields.get("stateful").is_some() {
        let named = json!({"type": "object", "additionalProperties": {"anyOf": [{"type": "null"}, {"$ref": "#/definitions/ServicePort"}]}});
        fields["ports"] = json!({"description": "The first is `$PORT`, and each is `$PORT_NAME`.", "anyOf": [named, {"type": ["string", "array"]}]});
    }
    if fields.get("resources").is_some() {
        fields["gpu"] = json!({"type": ["integer", "string"]});
    }
    schema["additionalProperties"] = false.into();
}
