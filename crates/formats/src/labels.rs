//! The names of a model's classes.

use std::path::Path;

use serde_json::Value;

use crate::Error;

const MAX_BYTES: usize = 8 << 20;

/// Reads one label on each line, a JSON list, a JSON map from numbers to labels, or the
/// `config.json` of a Hugging Face or timm model.
pub fn read(path: &Path) -> Result<Vec<String>, Error> {
    let text = cloister_vault::read_text(path, MAX_BYTES, "a file of labels")?;
    let named_json =
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let labels = match serde_json::from_str::<Value>(&text) {
        Ok(json) if json.is_object() || json.is_array() => from_json(&json),
        Err(error) if named_json || text.trim_start().starts_with('{') => {
            Err(format!("it is not valid JSON: {error}"))
        }
        _ => Ok(from_lines(&text)),
    };
    let labels =
        labels.and_then(|l| if l.is_empty() { Err("it has no labels".into()) } else { Ok(l) });
    labels.map_err(|problem| Error::invalid(path, problem))
}

/// Blank lines and comments are skipped. Sealing checks the count against the model.
fn from_lines(text: &str) -> Vec<String> {
    let lines = text.split(['\n', '\r']).map(|line| line.trim_matches(is_padding));
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
}

/// Old DOS tools end a file with Ctrl-Z, and joined files have byte order marks inside.
pub(crate) fn is_padding(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{1a}' | '\u{feff}')
}

fn from_json(json: &Value) -> Result<Vec<String>, String> {
    // Keras lists each class as its WordNet ID and then its name.
    let label = |value: &Value| {
        let text = value.as_array().and_then(|names| names.last()).unwrap_or(value).as_str();
        text.map(String::from).ok_or_else(|| format!("label {value} is not text"))
    };
    let nested = ["id2label", "label_names", "labels"].iter().find_map(|key| json.get(key));
    match nested.unwrap_or(json) {
        Value::Array(labels) => labels.iter().map(label).collect(),
        Value::Object(labels) if labels.keys().all(|key| key.parse::<usize>().is_ok()) => {
            let entry = |class: usize| labels.get(&class.to_string());
            let each = |class| label(entry(class).ok_or(format!("class {class} has no label"))?);
            (0..labels.len()).map(each).collect()
        }
        _ => Err("it has no \"id2label\"; give a list of labels, or one on each line".into()),
    }
}
