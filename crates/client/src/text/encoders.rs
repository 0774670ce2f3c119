//! Texts for an encoder, and what it makes of them: embeddings, classes, entities or ranks.

use std::sync::Arc;

use cloister_graph::{DType, Tensor, View};
use cloister_media::text::EncodedText;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Entity, Task, TextModel, compute};
use crate::classes::{Class, top_five};
use crate::{Error, Service};

/// How many of a call's texts are on their way at once, so that a server can batch them.
const IN_FLIGHT: usize = 4;

/// Tokenized texts. Each is a run of the model.
pub struct Texts {
    model: Arc<TextModel>,
    texts: Vec<String>,
    encoded: Vec<EncodedText>,
    has_query: bool,
}

/// An encoder's results. Each list has an entry for each text, in their order.
pub struct TextOutputs {
    /// `sentence_embedding` or `logits`.
    pub name: &'static str,
    /// `[texts, width]`, or for entities `[texts, tokens, classes]` with zeros after a text's end.
    pub tensor: Tensor,
    /// A classifier's best classes.
    pub top: Option<Vec<Vec<Class>>>,
    /// A token classifier's entities.
    pub entities: Option<Vec<Vec<Entity>>>,
    /// A cross-encoder's scores against the query.
    pub scores: Option<Vec<f32>>,
    /// The tokens of all texts together, without padding.
    pub tokens: usize,
}

/// The result of [`Service::embed`].
pub struct Embeddings {
    /// One for each text.
    pub vectors: Vec<Vec<f32>>,
    /// The tokens of all texts together.
    pub tokens: usize,
}

/// The result of [`Service::rerank`].
pub struct Relevance {
    /// One for each document, in their order. Higher is better.
    pub scores: Vec<f32>,
    /// The tokens of all pairs together.
    pub tokens: usize,
}

impl Texts {
    /// Tokenizes `texts`. With a `query`, each is the second of a pair.
    pub fn new(
        model: Arc<TextModel>,
        texts: Vec<String>,
        query: Option<&str>,
    ) -> Result<Self, Error> {
        let encoder = model.encoder()?;
        if query.is_some() {
            model.expect(Task::Classification)?;
        }
        if texts.is_empty() {
            return Err(Error::input("give at least one text"));
        }
        let encode = |(index, text): (usize, &String)| {
            let encoded = encoder.encode(query, text).map_err(Error::from);
            encoded.map_err(|error| match texts.len() {
                1 => error,
                count => error.context(format_args!("text {} of {count}", index + 1)),
            })
        };
        let encoded = texts.iter().enumerate().map(encode).collect::<Result<_, _>>()?;
        Ok(Self { model, texts, encoded, has_query: query.is_some() })
    }

    /// The number of texts, which is at least one.
    pub fn count(&self) -> usize {
        self.texts.len()
    }

    /// The model's inputs for one text.
    pub fn tensors(&self, index: usize) -> Result<Vec<Tensor>, Error> {
        Ok(self.model.encoder()?.tensors(&self.encoded[index], &self.model.metadata.ports())?)
    }

    /// What to keep of the model's outputs for one text.
    pub fn read(&self, index: usize, outputs: &[(&str, View)]) -> Result<Vec<f32>, Error> {
        Ok(self.model.encoder()?.read(&self.encoded[index], outputs)?)
    }

    /// Joins what [`Self::read`] gave for each text.
    pub fn finish(&self, rows: &[Vec<f32>]) -> Result<TextOutputs, Error> {
        let (encoder, parameters) = (self.model.encoder()?, &self.model.metadata.parameters);
        let (task, width) = (encoder.task(), rows.iter().map(Vec::len).max().unwrap_or(0));
        let lens = self.encoded.iter().map(|text| text.ids.len());
        let shape = match (task, lens.clone().max().unwrap_or(1)) {
            (Task::Entities, longest) => vec![rows.len(), longest, width / longest],
            _ => vec![rows.len(), width],
        };
        let padded = rows.iter().flat_map(|row| (0..width).map(|at| row.get(at).unwrap_or(&0.0)));
        let tensor = Tensor::from_values(DType::Float32, shape, padded.map(|&x| f64::from(x)));
        let (tensor, is_classifier) = (tensor.map_err(Error::input)?, task == Task::Classification);
        let name = if task == Task::Embedding { "sentence_embedding" } else { "logits" };
        let entities =
            (self.texts.iter().zip(&self.encoded).zip(rows)).map(|((text, encoded), row)| {
                encoder.entities((text, encoded), row, &parameters.labels)
            });
        let scores = rows.iter().map(|row| encoder.relevance(row));
        Ok(TextOutputs {
            name,
            top: is_classifier.then(|| top_five(&[(name, tensor.view())], parameters)).flatten(),
            entities: (task == Task::Entities).then(|| entities.collect()).transpose()?,
            scores: (self.has_query && width == 1).then(|| scores.collect()).transpose()?,
            tokens: lens.sum(),
            tensor,
        })
    }
}

impl TextOutputs {
    /// A cross-encoder's scores. Fails for any other model.
    pub fn relevance(&self) -> Result<Relevance, Error> {
        let scores = self.scores.clone().ok_or_else(|| {
            Error::input("the model has several classes; ranking takes a cross-encoder with one")
        })?;
        Ok(Relevance { scores, tokens: self.tokens })
    }
}

impl TextModel {
    /// Refuses a model with another task.
    pub fn expect(&self, wanted: Task) -> Result<(), Error> {
        let result = |task| match task {
            Task::Embedding => "embeddings",
            Task::Classification => "classes or ranks",
            Task::Entities => "entities",
        };
        match self.task()? {
            own if own == wanted => Ok(()),
            own => Err(Error::input(format!(
                "the model {:?} gives {}, not {}",
                self.name,
                result(own),
                result(wanted)
            ))),
        }
    }
}

impl Service {
    /// Runs an encoder on each text, paired with `query` if there is one.
    pub async fn infer_texts(
        &self,
        model: &Arc<TextModel>,
        texts: &[String],
        query: Option<&str>,
    ) -> Result<TextOutputs, Error> {
        let (texts, rows) = self.rows(model, texts, query).await?;
        texts.finish(&rows)
    }

    /// Returns a vector for each text.
    pub async fn embed(
        &self,
        model: &Arc<TextModel>,
        texts: &[String],
    ) -> Result<Embeddings, Error> {
        model.expect(Task::Embedding)?;
        let (texts, vectors) = self.rows(model, texts, None).await?;
        Ok(Embeddings { vectors, tokens: texts.encoded.iter().map(|text| text.ids.len()).sum() })
    }

    /// Scores each document against `query` with a cross-encoder.
    pub async fn rerank(
        &self,
        model: &Arc<TextModel>,
        query: &str,
        documents: &[String],
    ) -> Result<Relevance, Error> {
        self.infer_texts(model, documents, Some(query)).await?.relevance()
    }

    async fn rows(
        &self,
        model: &Arc<TextModel>,
        texts: &[String],
        query: Option<&str>,
    ) -> Result<(Texts, Vec<Vec<f32>>), Error> {
        let (model, texts, query) = (model.clone(), texts.to_vec(), query.map(String::from));
        let texts = compute(move || Texts::new(model, texts, query.as_deref())).await?;
        let runs = stream::iter(0..texts.count()).map(|index| self.row(&texts, index));
        let rows = runs.buffered(IN_FLIGHT).try_collect().await?;
        Ok((texts, rows))
    }

    async fn row(&self, texts: &Texts, index: usize) -> Result<Vec<f32>, Error> {
        let outputs =
            self.infer_pinned(&texts.model.metadata, &texts.tensors(index)?).await?.outputs?;
        texts.read(index, &Vec::from_iter(outputs.iter().map(|(name, x)| (&name[..], x.view()))))
    }
}
