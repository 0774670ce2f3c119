//! What a record's fields mean: a text with its label, a plain text, or a chat.

use cloister_graph::Language;
use serde_json::Value;

use super::records::Record;
use crate::data::Options;
use crate::data::classes::key;
use crate::data::table::TARGET_NAMES;
use crate::table::shown;
use crate::text::{Chat, Encoder, Example, TextProcessor};

/// Without `--text`, the first of these that a record has is taken. Two fields are a pair.
const TEXT_NAMES: [&[&str]; 4] =
    [&["text", "text_pair"], &["text"], &["sentence1", "sentence2"], &["sentence"]];
/// The most fields that an error lists.
const MAX_LISTED: usize = 10;

/// The fields that the options name, each by its [`key`].
pub(super) struct Fields {
    texts: Vec<String>,
    targets: Vec<String>,
    dropped: Vec<String>,
}

impl Fields {
    pub fn of(options: &Options) -> Self {
        let [texts, targets, dropped] = [&options.text, &options.target, &options.drop]
            .map(|names| names.iter().map(|name| key(name)).collect());
        Self { texts, targets, dropped }
    }

    /// The names by which a table's header is recognised.
    pub fn known(&self) -> Vec<String> {
        let usual =
            TEXT_NAMES.concat().into_iter().chain(TARGET_NAMES).chain(["prompt", "completion"]);
        usual.map(String::from).chain(self.texts.clone()).chain(self.targets.clone()).collect()
    }

    pub fn drop_from(&self, record: &mut Record) {
        record.retain(|name, _| !self.dropped.contains(name));
    }

    /// An encoder's example. A pair that has over `limit` tokens is cut, the longer text first.
    pub fn for_encoder(
        &self,
        record: &Record,
        encoder: Encoder,
        limit: Option<usize>,
    ) -> Result<Example, String> {
        let encoded = match self.texts(record)?[..] {
            [first, second] => encoder.tokenize(Some(first), second, limit),
            ref single => encoder.tokenize(None, single[0], limit),
        };
        let encoded = encoded.map_err(|error| error.to_string())?;
        let flags = encoded.types.iter().map(|&kind| 1 + u8::from(kind == 1)).collect();
        Ok(Example { ids: encoded.ids, flags })
    }

    /// The values of an encoder's target.
    pub fn label<'a>(&self, record: &'a Record) -> Result<Vec<&'a Value>, String> {
        if !self.targets.is_empty() {
            return self.targets.iter().map(|name| field(record, name, "")).collect();
        }
        match Vec::from_iter(TARGET_NAMES.into_iter().filter(|&it| record.contains_key(it)))[..] {
            [first, second, ..] => {
                Err(format!("{first:?} or {second:?} may be its label; name one with --target"))
            }
            [only] => Ok(vec![&record[only]]),
            [] => field(record, "label", "; give it one, or name its field with --target")
                .map(|it| vec![it]),
        }
    }

    /// A language model's example.
    pub fn for_language(
        &self,
        record: &Record,
        processor: &TextProcessor,
        language: &Language,
    ) -> Result<Example, String> {
        if let Some(name) = TARGET_NAMES
            .into_iter()
            .find(|&it| record.contains_key(it) && !self.texts.contains(&it.into()))
        {
            return Err(format!(
                "it has a {name:?}, but a language model learns only text; write the answer as a \
                 \"completion\" to a \"prompt\", or leave it out with --drop {name}"
            ));
        }
        let mut chat = Chat::default();
        let list = |name: &str| match record.get(name) {
            Some(Value::Array(list)) => Ok(list.clone()),
            None => Ok(Vec::new()),
            Some(_) => {
                Err(format!("its {name:?} is not a list; write it as one, in a file of JSON lines"))
            }
        };
        let has = |name: &str| self.texts.is_empty() && record.contains_key(name);
        let system = record.get("system").filter(|it| it.as_str() != Some(""));
        let system = system.filter(|_| !self.texts.contains(&"system".into()));
        let mut first = if has("messages") {
            chat.messages = list("messages")?;
            0
        } else if let [name] = &self.texts[..]
            && record.get(name).is_some_and(Value::is_array)
        {
            chat.messages = list(name)?;
            0
        } else if has("prompt") && record["prompt"].is_array() {
            chat.messages = list("prompt")?;
            let first = chat.messages.len();
            chat.messages.extend(list("completion")?);
            first
        } else {
            let texts = match has("prompt") || has("completion") {
                true => ["prompt", "completion"]
                    .into_iter()
                    .map(|name| {
                        field(record, name, "; name both fields, each with --text")
                            .and(text(record, name))
                    })
                    .collect::<Result<_, _>>()?,
                false => self.texts(record).map_err(|problem| match self.texts.is_empty() {
                    true if problem.starts_with("it has no") => {
                        format!("{problem}, or give \"messages\", or \"prompt\" and \"completion\"")
                    }
                    _ => problem,
                })?,
            };
            match texts[..] {
                [prompt, completion] if processor.chat_template(false).is_some() => {
                    chat.push("user", prompt);
                    chat.push("assistant", completion);
                }
                _ if system.is_some() => {
                    return Err("it has a \"system\", but is not a chat; put that in its text, or leave it out with --drop system".into());
                }
                [prompt, completion] => {
                    return processor.continuation((prompt, completion), language);
                }
                _ => return processor.continuation(("", texts[0]), language),
            }
            0
        };
        if system.is_some() && chat.messages.first().is_none_or(|it| it["role"] != "system") {
            chat.push("system", text(record, "system")?);
            chat.messages.rotate_right(1);
            first += 1;
        }
        chat.tools = list("tools")?;
        if let Some(variables) = record.get("chat_template_kwargs") {
            let variables =
                variables.as_object().ok_or("its \"chat_template_kwargs\" is not an object")?;
            chat.variables = variables.clone();
        }
        processor.conversation(&chat, first, language)
    }

    /// One text, or two.
    fn texts<'a>(&self, record: &'a Record) -> Result<Vec<&'a str>, String> {
        if !self.texts.is_empty() {
            return self.texts.iter().map(|name| text(record, name)).collect();
        }
        let is_there = |names: &&[&str]| names.iter().all(|&name| record.contains_key(name));
        let Some(names) = TEXT_NAMES.into_iter().find(is_there) else {
            return Err(missing(record, "text", "; name the text's field with --text"));
        };
        names.iter().map(|name| text(record, name)).collect()
    }
}

fn field<'a>(record: &'a Record, name: &str, remedy: &str) -> Result<&'a Value, String> {
    record.get(name).ok_or_else(|| missing(record, name, remedy))
}

fn missing(record: &Record, name: &str, remedy: &str) -> String {
    let own = Vec::from_iter(record.keys().take(MAX_LISTED).map(|name| shown(name)));
    format!("it has no {name:?} among its fields {own:?}{remedy}")
}

fn text<'a>(record: &'a Record, name: &str) -> Result<&'a str, String> {
    match field(record, name, "")? {
        Value::String(text) if !text.trim().is_empty() => Ok(text),
        Value::String(_) => {
            Err(format!("its {name:?} is empty; remove the line, or leave it out with --skip-line"))
        }
        _ => Err(format!("its {name:?} is not text; put it in quotation marks")),
    }
}
