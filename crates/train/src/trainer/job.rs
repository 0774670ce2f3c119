//! What is trained, checked before anything is written.

use std::path::{Path, PathBuf};

use cloister_graph::{Labels, Model, ProblemType, Target};
use cloister_vault::{Blob, Digest, Key, Kind, Reader, open_regular};
use ring::digest::{Context, SHA256};
use serde_json::{Map, Value};
use zeroize::Zeroizing;

use super::bookkeeping::Bookkeeping;
use crate::feed::Feed;
use crate::network::Network;
use crate::program::{Kept, Program};
use crate::{Error, Loss, Settings};

/// A sealed file. `path` is what errors call it.
pub struct Source {
    pub blob: Box<dyn Blob>,
    pub path: PathBuf,
    pub key: Key,
}

pub struct Job {
    pub(super) start: Reader,
    /// As the result will have it, but for its problem type.
    pub(super) model: Model,
    pub(super) network: Network,
    pub(super) kept: Kept,
    /// For training, and perhaps for validation.
    pub(super) feeds: Vec<Feed>,
    pub(super) settings: Settings,
    pub(super) loss: Loss,
    pub(super) bookkeeping: Bookkeeping,
}

impl Source {
    pub fn open(path: &Path, key: Key) -> Result<Self, Error> {
        Ok(Self { blob: Box::new(open_regular(path)?), path: path.into(), key })
    }

    /// For a run on this data set. The state shows both the data and the model, so where the model
    /// has a key, it takes both.
    pub fn state_key(&self, model: Option<&Key>) -> Key {
        self.key.derive("cloister/training/v1/state", model.map_or(&[], |key| key.expose()))
    }
}

impl Job {
    /// `data` has the training set, and then perhaps a validation set.
    pub fn new(model: Source, data: Vec<Source>, settings: Settings) -> Result<Self, Error> {
        Self::pooled(model, data.into_iter().map(|set| vec![set]).collect(), settings)
    }

    /// The same where each of the two may have several owners' files. It cannot be resumed.
    pub fn pooled(
        model: Source,
        data: Vec<Vec<Source>>,
        settings: Settings,
    ) -> Result<Self, Error> {
        settings.validate()?;
        let (start, description) = Reader::of(model.blob, &model.path, &model.key, Kind::Model)?;
        let mut model = Model::decode(&description, &start.section_lens().collect::<Vec<_>>())?;
        drop(description);
        model.problem_type = None;
        let start_labels = model.labels.heap_bytes();
        let network = Network::of(&model, &settings)?;
        let pool = |files: Vec<Source>| {
            files.into_iter().map(Feed::open).reduce(|all, next| all?.pool(next?))
        };
        let mut feeds = data.into_iter().filter_map(pool).collect::<Result<Vec<_>, _>>()?;
        let (input, outputs) = (network.shapes[0], network.outputs());
        feeds[0].describe(&mut model, input, outputs);
        feeds.iter_mut().try_for_each(|feed| feed.fit(&model, input, outputs))?;

        let unfit = |problem: &str| Err(Error::Unfit(problem.into()));
        let has_class = |feed: &Feed| matches!(feed.set.target, Target::Class(_));
        let (first, last) = (&feeds[0], &feeds[feeds.len() - 1]);
        if first.set.labels != last.set.labels || has_class(first) != has_class(last) {
            return unfit(
                "the validation set has other classes than the training set; seal both with the same --labels",
            );
        }
        if (first.set.dtype, first.set.scale) != (last.set.dtype, last.set.scale) {
            return unfit(
                "the validation set has another type or scale than the training set; seal both alike",
            );
        }
        let (own, other) = (&first.set.columns, &last.set.columns);
        if let Some((own, other)) = own.iter().zip(other).find(|(own, other)| own != other) {
            return unfit(&format!(
                "the validation set has the column {other:?} where the training set has {own:?}; give both the same columns, in one order"
            ));
        }
        let usual = if has_class(first) || network.ends_in_softmax {
            Loss::CrossEntropy
        } else {
            Loss::SquaredError
        };
        let loss = settings.loss.unwrap_or(usual);
        if loss == Loss::SquaredError && network.ends_in_softmax {
            return unfit(
                "a model that ends in a softmax is trained with cross-entropy; leave out --loss, or the softmax",
            );
        }
        if loss == Loss::CrossEntropy && outputs == 1 {
            return unfit(
                "cross-entropy needs a model with an output for each class, and this has one",
            );
        }
        let kept = Kept::of(&network, settings.moments());
        let sets = feeds.iter().map(|feed| &feed.set);
        let bookkeeping = Bookkeeping::of((&model, start_labels), &network, sets);
        // From here on only the model needs them.
        feeds.iter_mut().for_each(|feed| feed.set.labels = Labels::default());
        Ok(Self { start, model, network, kept, feeds, settings, loss, bookkeeping })
    }

    /// Of the model's file and each data set, as they were opened.
    pub fn digests(&self) -> Vec<Digest> {
        [self.start.digest()].into_iter().chain(self.feeds.iter().map(Feed::digest)).collect()
    }

    /// What the loss makes of the outputs. Squared error on classes gives scores that only rank them.
    pub(super) fn problem_type(&self) -> Option<ProblemType> {
        match (self.loss, self.feeds[0].set.target) {
            (Loss::CrossEntropy, _) => Some(ProblemType::SingleLabelClassification),
            (Loss::SquaredError, Target::Values(_)) => Some(ProblemType::Regression),
            (Loss::SquaredError, Target::Class(_)) => None,
        }
    }

    pub(super) fn programs(&self) -> Result<Vec<Program>, Error> {
        let program = |(number, feed)| {
            Program::new(&self.network, &self.kept, (feed, self.settings.batch), number == 0)
        };
        self.feeds.iter().enumerate().map(program).collect()
    }

    /// All that decides the result. The model counts by its content, since each start may seal it anew.
    pub fn binding(&self) -> Result<Map<String, Value>, Error> {
        let (mut hash, mut buffer) = (Context::new(&SHA256), self.buffer());
        for section in 0..self.start.section_lens().len() {
            self.start.stream(section, &mut buffer, |bytes| {
                hash.update(bytes);
                Ok::<_, Error>(())
            })?;
        }
        hash.update(&self.model.encode()?);
        let Ok(Value::Object(mut run)) = serde_json::to_value(&self.settings) else {
            unreachable!("it is a struct")
        };
        let digest = |number: usize| self.feeds.get(number).map(|feed| feed.digest().to_string());
        let files = [
            ("data", digest(0)),
            ("validation", digest(1)),
            ("model", Some(hex::encode(hash.finish()))),
        ];
        run.extend(files.map(|(name, digest)| (name.into(), digest.into())));
        Ok(run)
    }

    pub(super) fn buffer(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new(vec![0; cloister_vault::MAX_CHUNK_LEN])
    }
}
