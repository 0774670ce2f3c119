//! Checks the files that Hugging Face keeps beside a model, and makes its attachments of them.

use std::collections::BTreeMap;

use cloister_graph::{Attachment, Language, Model};
use serde_json::{Value, json};

use super::chat::check_template;
use super::recipe::{AddedToken, Recipe};
use super::{Chat, PoolingOptions, TextProcessor, encoder};
use crate::Error;

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// The files that [`attachments`] reads, relative to a model's folder.
pub const FILES: [&str; 11] = [
    Attachment::TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOOL_TEMPLATE,
    PROCESSOR_TEMPLATE,
    "config.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

/// The content of those of [`FILES`] that exist.
#[derive(Clone, Copy)]
pub(super) struct Files<'a>(&'a BTreeMap<String, Vec<u8>>);

/// Checks a model's text files, and returns the attachments to seal with it. `files` has those of
/// [`FILES`] that exist.
///
/// A language model may gain end-of-sequence tokens, and an encoder its labels. Any other model, or
/// an encoder without a tokenizer, gets no attachments and takes only tensors.
pub fn attachments(
    files: &BTreeMap<String, Vec<u8>>,
    model: &mut Model,
    pooling: PoolingOptions,
) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let files = Files(files);
    let Some(tokenizer) = files.text(Attachment::TOKENIZER)? else {
        let missing = "it is missing; `AutoTokenizer.from_pretrained(FOLDER)\
                       .save_pretrained(FOLDER)` in transformers writes it";
        return match model.language {
            Some(_) => Err(invalid(Attachment::TOKENIZER, missing)),
            None => Ok(Vec::new()),
        };
    };
    let config = files.json(TOKENIZER_CONFIG)?;
    let mut recipe = tokens(&config, &files.json(SPECIAL_TOKENS)?)?;
    if model.language.is_some() {
        recipe.chat_templates = templates(files, &config)?;
    } else {
        recipe.encoder = encoder::recipe(files, &config, model, pooling)?;
        if recipe.encoder.is_none() {
            return Ok(Vec::new());
        }
    }
    let mut processor = TextProcessor::new(tokenizer.as_bytes(), recipe)?;
    let mut attachments = vec![(Attachment::TOKENIZER.into(), tokenizer.into_bytes())];
    if let Some((language, decoder)) = model.language.as_mut().zip(processor.decoder.clone()) {
        check_size(&processor, language)?;
        for token in [processor.named_token("eos_token"), end_of_turn(&processor)] {
            let is_new = |it: &u32| !language.eos_tokens.contains(it);
            let token = token.filter(is_new).filter(|&it| (it as usize) < language.vocabulary);
            language.eos_tokens.extend(token);
        }
        processor.recipe.strips_first_space = decoder.strips_first_space;
        attachments.push((Attachment::VOCABULARY.into(), decoder.vocabulary.encoded().to_vec()));
    }
    let recipe = json!(processor.recipe).to_string().into_bytes();
    attachments.insert(1, (Attachment::TEXT_RECIPE.into(), recipe));
    Ok(attachments)
}

/// Changes the attachment `text.json` so that an encoder's one output is not a sigmoid's logit.
pub fn without_sigmoid(recipe: &[u8]) -> Result<Vec<u8>, Error> {
    let mut recipe = Recipe::decode(recipe)?;
    recipe.encoder.iter_mut().for_each(|encoder| encoder.has_sigmoid = false);
    Ok(json!(recipe).to_string().into_bytes())
}

pub(super) fn invalid(file: &str, problem: impl std::fmt::Display) -> Error {
    Error::invalid(file.as_ref(), problem)
}

impl Files<'_> {
    pub fn text(self, name: &str) -> Result<Option<String>, Error> {
        let decode = |bytes: &Vec<u8>| {
            cloister_text::decode_text(bytes).ok_or_else(|| invalid(name, "it is not text"))
        };
        self.0.get(name).map(decode).transpose()
    }

    /// A missing file counts as `null`.
    pub fn json(self, name: &str) -> Result<Value, Error> {
        let parsed = self.text(name)?.map_or(Ok(Value::Null), |text| serde_json::from_str(&text));
        parsed.map_err(|error| invalid(name, format!("it is not valid JSON: {error}")))
    }
}

/// The part of a recipe that names tokens.
fn tokens(config: &Value, special_tokens: &Value) -> Result<Recipe, Error> {
    let mut recipe = Recipe::default();
    let name = |token: &Value| {
        let name = token.as_str().or_else(|| token["content"].as_str());
        name.filter(|name| !name.is_empty()).map(String::from)
    };
    // In `transformers` the older file wins, unless the config lists the added tokens itself.
    let is_complete = config.get("added_tokens_decoder").is_some();
    let sources = if is_complete { [special_tokens, config] } else { [config, special_tokens] };
    for (key, value) in sources.into_iter().filter_map(Value::as_object).flatten() {
        if key.ends_with("_token") {
            recipe.special_tokens.extend(name(value).map(|name| (key.clone(), name)));
        } else if let ("additional_special_tokens" | "extra_special_tokens", Value::Array(list)) =
            (&key[..], value)
        {
            recipe.additional_special_tokens = list.iter().filter_map(name).collect();
        }
    }
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        let token = serde_json::from_value(token.clone()).ok().zip(id.parse().ok());
        let (token, id) = token
            .ok_or_else(|| invalid(TOKENIZER_CONFIG, format!("added token {id:?} is malformed")))?;
        recipe.added_tokens.push(AddedToken { id, ..token });
    }
    recipe.added_tokens.sort_by_key(|token| token.id);
    // These classes replace the file's post-processor on loading. Others ignore the two settings.
    let (class, bos) = (config["tokenizer_class"].as_str(), config["add_bos_token"].as_bool());
    let overrules = |class: &str| class.contains("Llama") || class.contains("Gemma");
    if class.map_or(bos.is_some(), overrules) {
        recipe.adds_bos_and_eos = Some([bos.unwrap_or(true), config["add_eos_token"] == true]);
    }
    Ok(recipe)
}

/// Files of their own come before the config, as in `transformers`.
fn templates(files: Files, config: &Value) -> Result<BTreeMap<String, String>, Error> {
    let mut found = Vec::new();
    for (name, file) in [("default", TEMPLATE), ("tool_use", TOOL_TEMPLATE)] {
        found.extend(files.text(file)?.map(|source| (file, name.to_owned(), source)));
    }
    let processor = files.json(PROCESSOR_TEMPLATE)?;
    for (file, config) in [(TOKENIZER_CONFIG, config), (PROCESSOR_TEMPLATE, &processor)] {
        let malformed = || invalid(file, "its chat_template is not text, nor a list of named ones");
        let named = match &config["chat_template"] {
            _ if !found.is_empty() => break,
            Value::Null => Vec::new(),
            Value::Array(list) => {
                list.iter().map(|it| (it["name"].as_str(), &it["template"])).collect()
            }
            Value::Object(map) => map.iter().map(|(name, it)| (Some(&name[..]), it)).collect(),
            only => vec![(Some("default"), only)],
        };
        for (name, source) in named {
            let (name, source) = name.zip(source.as_str()).ok_or_else(malformed)?;
            found.push((file, name.to_owned(), source.to_owned()));
        }
    }
    found.retain(|(_, name, source)| {
        matches!(&name[..], "default" | "tool_use") && !source.is_empty()
    });
    let check = |(file, name, source): (&str, String, String)| match check_template(&source) {
        Ok(()) => Ok((name, source)),
        Err(problem) => Err(invalid(file, format!("{problem}; mend or remove the template"))),
    };
    found.into_iter().map(check).collect()
}

/// A model may have spare rows, and a tokenizer may have added tokens that the model lacks. But
/// ordinary pieces beyond the model's rows mean that the two do not belong together.
fn check_size(processor: &TextProcessor, language: &Language) -> Result<(), Error> {
    match (processor.tokenizer.inner.get_vocab_size(false), language.vocabulary) {
        (pieces, rows) if pieces > rows => Err(invalid(
            Attachment::TOKENIZER,
            format!(
                "it has {pieces} tokens, but the model has {rows}; use the model's own tokenizer"
            ),
        )),
        _ => Ok(()),
    }
}

/// The special token with which the template ends an answer. A GGUF file often names only the one
/// that ends a document, and the model would then go on to write the user's next turn.
fn end_of_turn(processor: &TextProcessor) -> Option<u32> {
    const ANSWER: &str = "The answer";
    let mut chat = Chat::default();
    chat.push("user", "A question");
    chat.push("assistant", ANSWER);
    chat.variables.insert("add_generation_prompt".into(), false.into());
    let text = processor.render(&chat).ok()?;
    let (_, control) = processor.tokenizer.control_at(text.rsplit_once(ANSWER)?.1.trim_start())?;
    control.is_special.then_some(control.id)
}
