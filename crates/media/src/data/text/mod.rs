//! Sealing texts and chats as one model's tokens. The file is tokenized twice, so that no text is
//! held in memory: to check it and find its longest example, and then to seal it.

mod fields;
mod labels;
mod records;

use std::path::Path;
use std::sync::Arc;

use cloister_graph::{DType, DataSet, Model, Target, TextSet};
use serde_json::Value;

use self::fields::Fields;
use self::labels::LabelScan;
pub(super) use self::records::starts_json;
use self::records::{Record, Records};
use super::targets::ResolvedTargets;
use super::{Options, ScannedData};
use crate::Error;
use crate::text::{Example, Task, TextProcessor};

/// The host sees the examples' common length, so by default that is a multiple of this.
const PADDING: usize = 32;

/// The model that texts are tokenized for.
pub struct TextModel {
    /// Its description, whose constants and nodes are not needed.
    pub model: Model,
    /// Its tokenizer and recipe.
    pub processor: TextProcessor,
    /// See [`TextSet::tokenizer`].
    pub tokenizer: String,
}

/// What was found in a file of texts.
#[derive(Clone, Debug, Default)]
pub struct TextSummary {
    /// The number of tokens in the longest example, before it was cut or padded.
    pub longest: usize,
    /// The number of examples that were cut.
    pub truncated: u64,
    /// The first line that spells out a special token, which has stayed text.
    pub special_token_line: Option<u64>,
    /// The lines above a table's header, which were left out.
    pub ignored_lines: Vec<u64>,
}

struct Texts {
    records: Records,
    fields: Fields,
    model: Arc<TextModel>,
    /// The most tokens in an example.
    limit: usize,
    /// What to do about a longer one, unless it is to be cut.
    remedy: Option<String>,
}

/// Reads the texts at `path`, and checks that `model` can be trained on each.
pub fn find_texts(
    path: &Path,
    options: &Options,
    model: Arc<TextModel>,
) -> Result<ScannedData, Error> {
    super::check_unsealed(path)?;
    let invalid = |problem| Error::invalid(path, problem);
    check_options(options, &model).map_err(|problem| invalid(problem.into()))?;
    let (most, fixed) = model.lengths().map_err(Error::Text)?;
    match (options.length, fixed) {
        (Some(given), Some(fixed)) if given != fixed => {
            return Err(Error::Text(format!(
                "the model takes exactly {fixed} tokens; leave out --length"
            )));
        }
        (Some(given), _) if !(2..=most).contains(&given) => {
            return Err(Error::Text(format!(
                "give --length from 2 to {most}, the model's context"
            )));
        }
        _ => {}
    }
    let limit = options.length.unwrap_or(most);
    let remedy = match limit < most {
        true => format!("--length is {limit}; raise that"),
        false => format!("the model takes {most}; shorten it"),
    };
    let fields = Fields::of(options);
    let records = Records::open(path, &options.layout, &fields.known())?;
    let texts =
        Texts { records, fields, model, limit, remedy: (!options.truncate).then_some(remedy) };

    let (mut summary, mut labels, mut count) = (TextSummary::default(), LabelScan::default(), 0);
    let (mut shortest, processor) = ((usize::MAX, 0), &texts.model.processor);
    texts.each(|line, record, (example, len)| {
        if processor.encoder().is_some() {
            let added =
                texts.fields.label(record).and_then(|it| labels.add(line, &it, options.regression));
            added.map_err(|problem| texts.records.invalid(line, problem))?;
        }
        if summary.special_token_line.is_none()
            && record.values().any(|it| has_special_token(processor, it))
        {
            summary.special_token_line = Some(line);
        }
        (summary.longest, shortest) =
            (summary.longest.max(len), shortest.min((example.ids.len(), line)));
        summary.truncated += u64::from(len > limit);
        count += 1;
        Ok(())
    })?;
    if count == 0 {
        return Err(invalid("it has no examples".into()));
    }
    let has_mask = texts.model.model.inputs.iter().any(|port| port.name == "attention_mask");
    let may_pad = has_mask || processor.encoder().is_none();
    let rounded = summary.longest.next_multiple_of(if may_pad { PADDING } else { 1 });
    let length = options.length.or(fixed).unwrap_or(rounded.min(most));
    if !may_pad && shortest.0 < length {
        let problem = "it needs padding, which would change the result of a model without the \
                       input attention_mask; export the model with that";
        return Err(texts.records.invalid(shortest.1, problem));
    }
    let ResolvedTargets { target, labels, values: targets, respelled } = match processor.encoder() {
        Some(_) => {
            labels.resolve(&texts.records, options, &texts.model.model.labels)?.map_err(invalid)?
        }
        None => ResolvedTargets {
            target: Target::NextToken,
            labels: Vec::new(),
            values: Vec::new(),
            respelled: Vec::new(),
        },
    };
    if let Records::Table { start, .. } = &texts.records {
        summary.ignored_lines.clone_from(&start.ignored);
    }
    let pad = processor.encoder().map_or(0, |encoder| encoder.pad_token());
    let set = DataSet {
        count,
        dtype: DType::Int32,
        shape: vec![2, length],
        scale: None,
        target,
        labels: labels.into_iter().collect(),
        columns: Vec::new(),
        table: None,
        text: Some(TextSet {
            tokenizer: texts.model.tokenizer.clone(),
            pad_token: (pad != 0).then_some(pad),
        }),
    };
    set.validate().map_err(invalid)?;
    let read = Box::new(move |take: &mut dyn FnMut(&[u8]) -> _| {
        texts.each(|_, _, (Example { ids: mut values, flags }, _)| {
            // An example that has grown since the first pass gets a record of the wrong size.
            let length = length.max(values.len());
            values.resize(length, pad);
            values.extend(flags.into_iter().map(u32::from));
            values.resize(2 * length, 0);
            take(bytemuck::cast_slice(&values))
        })
    });
    Ok(ScannedData { set, table: None, text: Some(summary), respelled, targets, read })
}

fn check_options(options: &Options, model: &TextModel) -> Result<(), &'static str> {
    let Options { targets, scale, split, keep, categorical, size, channels, .. } = options;
    let has_labels = options.regression || !options.labels.is_empty() || !options.target.is_empty();
    if targets.is_some() || scale.is_some() || split.is_some() {
        Err("a second file, --scale and --split are not for text")
    } else if !keep.is_empty() || !categorical.is_empty() || size.is_some() || channels.is_some() {
        Err("--keep, --categorical, --size and --channels are not for text")
    } else if options.text.len() > 2 {
        Err("give --text once, or twice for a pair")
    } else if has_labels && model.model.language.is_some() {
        Err("--labels, --regression and --target are for an encoder, and this is a language model")
    } else {
        Ok(())
    }
}

fn has_special_token(processor: &TextProcessor, value: &Value) -> bool {
    match value {
        Value::String(text) => processor.has_special_token(text),
        Value::Array(items) => items.iter().any(|it| has_special_token(processor, it)),
        Value::Object(fields) => fields.values().any(|it| has_special_token(processor, it)),
        _ => false,
    }
}

impl TextModel {
    /// The most tokens that it takes, and the only number of them if its input is fixed.
    fn lengths(&self) -> Result<(usize, Option<usize>), String> {
        match (&self.model.language, self.processor.encoder()) {
            (Some(language), None) => Ok((language.context, None)),
            (None, Some(encoder)) if encoder.task() == Task::Classification => {
                Ok(encoder.lengths(&self.model.inputs))
            }
            _ => Err("the model neither generates text nor classifies whole texts".into()),
        }
    }
}

impl Texts {
    /// Calls `take` with each line's number and record, its example, and that example's length
    /// before it was cut.
    fn each(
        &self,
        mut take: impl FnMut(u64, &Record, (Example, usize)) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.records.each(|line, mut record| {
            self.fields.drop_from(&mut record);
            let example =
                self.tokenize(line, &record).map_err(|it| self.records.invalid(line, it))?;
            take(line, &record, example)
        })
    }

    fn tokenize(&self, line: u64, record: &Record) -> Result<(Example, usize), String> {
        let TextModel { model, processor, .. } = &*self.model;
        let within = |limit| match (processor.encoder(), &model.language) {
            (Some(encoder), _) => self.fields.for_encoder(record, encoder, limit),
            (None, language) => {
                let language = language.as_ref().expect("it was checked with its lengths");
                self.fields.for_language(record, processor, language)
            }
        };
        let mut example = within(None)?;
        let (len, limit) = (example.ids.len(), self.limit);
        if len > limit {
            if let Some(remedy) = &self.remedy {
                return Err(format!(
                    "it has {len} tokens, but {remedy}, leave it out with --skip-line {line}, or \
                     cut all that are too long with --truncate"
                ));
            } else if processor.encoder().is_some() {
                example = within(Some(limit))?;
            }
            example.ids.truncate(limit);
            example.flags.truncate(limit);
        }
        let rows = model.language.as_ref().map_or(i32::MAX as usize, |it| it.vocabulary);
        if let Some(id) = example.ids.iter().find(|&&id| id as usize >= rows) {
            return Err(format!("it has the token {id}, but the model knows only {rows} tokens"));
        } else if example.flags.iter().all(|&flag| flag == 0) {
            return Err(format!(
                "it has nothing to learn in its first {} tokens; shorten its prompt, or leave it \
                 out with --skip-line {line}",
                example.ids.len()
            ));
        }
        Ok((example, len))
    }
}
