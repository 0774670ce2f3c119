//! Hugging Face's tokenizer, and a way to keep the special tokens in a text from counting as such.
//!
//! The library takes all special tokens in a text as tokens, or all as text. To mix the two, each
//! real one is replaced by a placeholder: an added token of our own, whose name is random so that
//! nobody can type it. The text around it is then split just as it would be around the real token.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tokenizers::EncodeOptions;

use super::recipe::{AddedToken, Recipe};

pub(super) struct Tokenizer {
    pub inner: tokenizers::Tokenizer,
    /// The steps of the file's decoder, in order.
    pub decoder_steps: Vec<Value>,
    /// Whether the vocabulary spells bytes with GPT-2's alphabet.
    pub is_byte_level: bool,
    /// What marks a piece that continues a word, if the model is WordPiece.
    pub subword_prefix: Option<String>,
    pub unknown: Option<u32>,
    pub placeholder_id: u32,
    placeholder: String,
    controls: HashMap<String, Control>,
    control_ids: HashMap<u32, String>,
    /// The lengths of the control tokens that begin with each character.
    control_lens: HashMap<char, BTreeSet<usize>>,
}

/// A token that gives a prompt its structure.
#[derive(Clone, Copy)]
pub(super) struct Control {
    pub id: u32,
    /// If not, it is one such as `<tool_call>`, which is part of the text that a model writes.
    pub is_special: bool,
    lstrip: bool,
    rstrip: bool,
}

type RawObject<'a> = BTreeMap<String, &'a RawValue>;

impl Tokenizer {
    pub fn load(json: &[u8], recipe: &Recipe) -> Result<Self, String> {
        let invalid = |error: serde_json::Error| format!("it is not a tokenizer's JSON: {error}");
        let (mut outline, tables) = outline(json).map_err(invalid)?;
        let listed = outline.remove("added_tokens").filter(|list| !list.is_null());
        let listed = serde_json::from_value(listed.unwrap_or(json!([]))).map_err(invalid)?;
        let mut added = with_configured(listed, recipe);

        let mut promoted = HashSet::new();
        for token in added.iter_mut().filter(|it| !it.special && is_markup(&it.content, recipe)) {
            token.special = true;
            promoted.insert(token.content.clone());
        }
        let placeholder = format!("\u{fdd0}{:032x}", u128::from_le_bytes(cloister_vault::random()));
        added.push(AddedToken { content: placeholder.clone(), ..AddedToken::default() });
        outline.insert("added_tokens".into(), json!(added));
        // These are leftovers of whichever call came last before the file was saved.
        outline.extend(["truncation", "padding"].map(|key| (key.into(), Value::Null)));

        let unusable =
            |error: &dyn ToString| format!("it cannot be used: {:.200}", error.to_string());
        let outline = tokenizers::canonicalize_str(&Value::from(outline).to_string());
        let outline: Value =
            serde_json::from_str(&outline.map_err(|error| unusable(&error))?).map_err(invalid)?;
        let whole = with_tables(outline.clone(), tables)?;
        let inner = catch_unwind(|| tokenizers::from_json(&whole));
        let inner =
            inner.map_err(|_| unusable(&"it is malformed"))?.map_err(|error| unusable(&error))?;

        let (model, decoder) = (&outline["model"], &outline["decoder"]);
        let unknown = model["unk_token"].as_str().and_then(|name| inner.token_to_id(name));
        let prefix = model["continuing_subword_prefix"].as_str();
        let mut tokenizer = Self {
            decoder_steps: match decoder["decoders"].as_array() {
                Some(steps) => steps.clone(),
                None => Vec::from_iter(decoder.is_object().then(|| decoder.clone())),
            },
            is_byte_level: model["byte_level"] == true,
            subword_prefix: prefix.filter(|_| model["type"] == "WordPiece").map(String::from),
            unknown: unknown.or(model["unk_id"].as_u64().map(|id| id as u32)),
            placeholder_id: inner.token_to_id(&placeholder).unwrap_or(u32::MAX),
            placeholder,
            controls: HashMap::new(),
            control_ids: HashMap::new(),
            control_lens: HashMap::new(),
            inner,
        };
        tokenizer.index_controls(&promoted);
        Ok(tokenizer)
    }

    fn index_controls(&mut self, promoted: &HashSet<String>) {
        for (id, token) in self.inner.get_added_vocabulary().get_added_tokens_decoder() {
            let Some(first) = token.content.chars().next().filter(|_| token.special) else {
                continue;
            };
            let (is_special, lstrip, rstrip) =
                (!promoted.contains(&token.content), token.lstrip, token.rstrip);
            self.control_lens.entry(first).or_default().insert(token.content.len());
            self.control_ids.insert(id, token.content.clone());
            self.controls.insert(token.content, Control { id, is_special, lstrip, rstrip });
        }
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.control(token).map(|control| control.id).or_else(|| self.inner.token_to_id(token))
    }

    pub fn control(&self, token: &str) -> Option<Control> {
        self.controls.get(token).copied()
    }

    pub fn control_names(&self) -> impl Iterator<Item = &str> {
        self.controls.keys().map(String::as_str)
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.control_ids.contains_key(&id)
    }

    /// The longest control token that `text` begins with, and its length.
    pub fn control_at(&self, text: &str) -> Option<(usize, Control)> {
        let lens = self.control_lens.get(&text.chars().next()?)?;
        lens.iter().rev().find_map(|&len| Some((len, self.control(text.get(..len)?)?)))
    }

    /// The tokens that the file puts before and after a single text.
    pub fn frame(&self) -> [Vec<u32>; 2] {
        let template = self.inner.get_post_processor().single();
        [&template.prefix, &template.suffix].map(|run| run.iter().map(|it| it.0.id()).collect())
    }

    /// Encodes a text in which every control token counts.
    pub fn encode_trusted(&self, text: &str) -> Result<Vec<u32>, String> {
        self.run(text, false)
    }

    /// Encodes a text in which only the control tokens at `real` count, which must be in order.
    pub fn encode_with(
        &self,
        text: &str,
        real: &[(Range<usize>, Control)],
    ) -> Result<Vec<u32>, String> {
        let (mut masked, mut done) = (String::with_capacity(text.len()), 0);
        for (range, control) in real {
            let before = &text[done.min(range.start)..range.start];
            masked.extend([
                if control.lstrip { before.trim_end() } else { before },
                &self.placeholder,
            ]);
            let after = &text[range.end..];
            done = text.len() - if control.rstrip { after.trim_start() } else { after }.len();
        }
        masked.push_str(&text[done..]);
        let (mut real, mut tokens) = (real.iter(), Vec::new());
        for id in self.run(&masked, true)? {
            match self.control_ids.get(&id).filter(|_| Some(id) != self.unknown) {
                _ if id == self.placeholder_id => {
                    tokens.push(real.next().ok_or("the tokenizer's numbers have gaps")?.1.id);
                }
                // The vocabulary has it as an ordinary piece too, as XLM-RoBERTa's does.
                Some(name) => tokens.extend(self.spell(name)?),
                None => tokens.push(id),
            }
        }
        Ok(tokens)
    }

    /// Encodes a text that goes on from another, so that it does not count as a beginning.
    pub fn encode_continuation(&self, text: &str) -> Result<Vec<u32>, String> {
        let start =
            Control { id: self.placeholder_id, is_special: true, lstrip: false, rstrip: false };
        let mut tokens = self.encode_with(text, &[(0..0, start)])?;
        tokens.retain(|&id| id != self.placeholder_id);
        Ok(tokens)
    }

    /// Encodes one character at a time.
    fn spell(&self, text: &str) -> Result<Vec<u32>, String> {
        let mut tokens = Vec::new();
        for character in text.chars() {
            let alone = character.to_string();
            match self.inner.token_to_id(&alone).filter(|_| character.is_ascii_graphic()) {
                Some(id) => tokens.push(id),
                None => tokens.extend(self.run(&format!("{}{alone}", self.placeholder), true)?),
            }
        }
        let is_text = |id: u32| Some(id) == self.unknown || !self.is_control(id);
        tokens.retain(|&id| id != self.placeholder_id && is_text(id));
        Ok(tokens)
    }

    fn run(&self, text: &str, controls_are_text: bool) -> Result<Vec<u32>, String> {
        let options = EncodeOptions::no_specials().with_encode_special_tokens(controls_are_text);
        let mut tokens = Vec::new();
        let encode = AssertUnwindSafe(|| self.inner.encode_into(text, &options, &mut tokens));
        let done = catch_unwind(encode).unwrap_or_else(|_| Err("it is malformed".into()));
        done.map_err(|error| format!("the model's tokenizer fails on this text: {error}"))?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }
}

/// Adds the tokens that only the tokenizer's config names, as `transformers` does on loading.
fn with_configured(mut added: Vec<AddedToken>, recipe: &Recipe) -> Vec<AddedToken> {
    let named = recipe.special_tokens.values().chain(&recipe.additional_special_tokens);
    let bare = |name: &String| AddedToken { content: name.clone(), ..AddedToken::default() };
    let mut known: HashSet<String> = added.iter().map(|token| token.content.clone()).collect();
    let configured = recipe.added_tokens.iter().cloned().chain(named.clone().map(bare));
    added.extend(configured.filter(|token| known.insert(token.content.clone())));
    let named: HashSet<&String> = named.collect();
    added.iter_mut().for_each(|token| token.special |= named.contains(&token.content));
    added
}

/// Whether an added token that is not special still structures a chat. Others, such as Gemma's
/// `<table>` or its runs of spaces, are only short spellings of ordinary text.
fn is_markup(token: &str, recipe: &Recipe) -> bool {
    let is_between = |[open, close]: [&str; 2]| token.starts_with(open) && token.ends_with(close);
    let is_used = || recipe.chat_templates.values().any(|source| source.contains(token));
    [["<|", "|>"], ["<｜", "｜>"]].into_iter().any(is_between)
        || ([["<", ">"], ["[", "]"]].into_iter().any(is_between) && is_used())
}

/// Parses all but the vocabulary and the merges, whose tree of values would take ten times their
/// size. Those are returned as text, and left empty in the tree.
fn outline(json: &[u8]) -> serde_json::Result<(Map<String, Value>, RawObject<'_>)> {
    let parse = |object: RawObject| {
        let entry = |(key, raw): (String, &RawValue)| Ok((key, serde_json::from_str(raw.get())?));
        object.into_iter().map(entry).collect::<serde_json::Result<Map<_, _>>>()
    };
    let mut top: RawObject = serde_json::from_slice(json)?;
    let model = top.remove("model").ok_or_else(|| serde::de::Error::missing_field("model"))?;
    // The library reads the vocabulary to upgrade this one order of steps.
    let steps = top.get("pre_tokenizer").and_then(|raw| raw.get().split_once("\"ByteLevel\""));
    let needs_vocabulary = steps.is_some_and(|(_, later)| later.contains("\"Digits\""));
    let (tables, rest): (RawObject, RawObject) =
        serde_json::from_str::<RawObject>(model.get())?.into_iter().partition(|(key, raw)| {
            (key == "merges" || (key == "vocab" && !needs_vocabulary)) && raw.get() != "null"
        });
    let (mut top, mut model) = (parse(top)?, parse(rest)?);
    let empty = |raw: &RawValue| if raw.get().starts_with('[') { json!([]) } else { json!({}) };
    model.extend(tables.iter().map(|(key, raw)| (key.clone(), empty(raw))));
    top.insert("model".into(), model.into());
    Ok((top, tables))
}

/// Undoes [`outline`], with each merge as a pair.
fn with_tables(mut outline: Value, tables: RawObject) -> Result<String, String> {
    let mut model = outline.as_object_mut().and_then(|top| top.remove("model")).unwrap_or_default();
    model.as_object_mut().into_iter().for_each(|it| it.retain(|key, _| !tables.contains_key(key)));
    let mut whole = String::from("{\"model\":{");
    for (key, table) in tables {
        let _ = write!(whole, "\"{key}\":");
        let old_merges =
            (key == "merges").then(|| serde_json::from_str::<Vec<String>>(table.get()));
        let Some(Ok(merges)) = old_merges else {
            whole.extend([table.get(), ","]);
            continue;
        };
        whole.push('[');
        for merge in merges.iter().filter(|merge| !merge.starts_with("#version")) {
            let pair = merge.split_once(' ').filter(|(_, right)| !right.contains(' '));
            let pair = pair.ok_or_else(|| format!("the merge {merge:?} is not two tokens"))?;
            let _ = write!(whole, "{},", json!(pair));
        }
        whole.truncate(whole.trim_end_matches(',').len());
        whole.push_str("],");
    }
    // Both are objects with at least a field, so each can go on from an opening brace.
    whole.extend([&model.to_string()[1..], ",", &outline.to_string()[1..]]);
    Ok(whole)
}
